// A number is set with a true minus sign and commas, which neither sorting nor a spreadsheet reads.
function plain(cell) {
  const text = cell.textContent.trim().replace(/\s+/g, " ");
  if (text === "–") return "";
  if (cell.matches("tbody .number")) return text.replaceAll("−", "-").replaceAll(",", "");
  return text;
}

// The first click sorts upwards, the second downwards, and the third gives the first order back.
function sort(heading) {
  const table = heading.closest("table");
  const next = { ascending: "descending", descending: null }[heading.ariaSort];
  const order = heading.ariaSort ? next : "ascending";
  for (const other of heading.parentElement.cells) other.ariaSort = other === heading ? order : null;
  table.firstOrder ??= [...table.tBodies[0].rows];
  const sign = order === "descending" ? -1 : 1;
  const compare = heading.matches(".number")
    ? (a, b) => parseFloat(a.replace("< ", "")) - parseFloat(b.replace("< ", ""))
    : new Intl.Collator(undefined, { numeric: true }).compare;
  const keyed = table.firstOrder.map((row) => [plain(row.cells[heading.cellIndex]), row]);
  if (order) keyed.sort(([a], [b]) => !a - !b || sign * compare(a, b)); // What is undefined stays last.
  for (const [, row] of keyed) table.tBodies[0].append(row);
}

// A heading that spans columns is repeated in each, so that every row has the same number of cells.
function headings(table) {
  const spread = (row) => [...row.cells].flatMap((cell) => Array(cell.colSpan).fill(plain(cell)));
  const rows = [...table.tHead.rows].map(spread);
  return rows[0].map((_, at) => rows.map((row) => row[at]).filter(Boolean).join(": "));
}

// A spreadsheet would run a text that starts like a formula.
const disarmed = (text) => (/^[=+\-@]/.test(text) && isNaN(text) ? `'${text}` : text);
const quoted = (text) => (text.includes('"') ? `"${text.replaceAll('"', '""')}"` : text);

// A selection across a table's rows is copied as whole rows, so that the columns stay in line.
function copyRows(event) {
  const selection = getSelection();
  const around = selection.rangeCount && selection.getRangeAt(0).commonAncestorContainer;
  const table = around.closest?.("figure, details")?.querySelector("table");
  const chosen = (row) => selection.containsNode(row, true);
  if (!table || [...table.rows].filter(chosen).length < 2) return;
  const lines = [...table.tBodies[0].rows].filter(chosen).map((row) => [...row.cells].map(plain));
  if (chosen(table.tHead)) lines.unshift(headings(table));
  const safe = lines.map((line) => line.map(disarmed));
  const bare = document.createElement("table");
  for (const line of safe) {
    const row = bare.insertRow();
    for (const text of line) row.insertCell().textContent = text;
  }
  event.clipboardData.setData("text/plain", safe.map((line) => line.map(quoted).join("\t")).join("\n"));
  event.clipboardData.setData("text/html", bare.outerHTML);
  event.preventDefault();
}

function copyTable(button) {
  getSelection().selectAllChildren(figureOf(button).querySelector("table"));
  const copied = document.execCommand("copy");
  if (copied) getSelection().removeAllRanges();
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

for (const heading of document.querySelectorAll("th[tabindex]")) {
  heading.addEventListener("click", () => getSelection().isCollapsed && sort(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sort(heading));
}
for (const button of document.querySelectorAll("button.copy")) {
  button.addEventListener("click", () => copyTable(button));
}
document.addEventListener("copy", copyRows);
