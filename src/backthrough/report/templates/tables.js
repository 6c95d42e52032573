// A number is set with a true minus sign and commas, which neither sorting nor a spreadsheet reads.
function plain(cell) {
  const text = cell.textContent.trim().replace(/\s+/g, " ");
  if (text === "–") return "";
  if (cell.matches("tbody .number")) return text.replaceAll("−", "-").replaceAll(",", "");
  return text;
}

const wholeTable = (element) => element.closest(".bands").firstElementChild;
const headingsOf = (table) => [...[...table.tHead.rows].at(-1).cells];
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

// So many leading columns tell the rows apart, and are repeated in every band.
function keyColumns(table) {
  const rows = [...table.tBodies[0].rows];
  const distinct = (count) => new Set(rows.map((row) => [...row.cells].slice(0, count).map(plain).join())).size;
  return [1, 2, 3].find((count) => distinct(count) === rows.length) ?? 1;
}

function band(table, columns) {
  const copy = table.cloneNode(false);
  for (const part of [table.tHead, table.tBodies[0]]) {
    const section = copy.appendChild(part.cloneNode(false));
    for (const row of part.rows) {
      const line = section.insertRow();
      const cells = [...row.cells].flatMap((cell) => Array(cell.colSpan).fill(cell));
      columns.forEach((column, at) => {
        if (at && cells[column] === cells[columns[at - 1]]) return line.lastChild.colSpan++;
        const cell = line.appendChild(cells[column].cloneNode(true));
        cell.colSpan = 1;
        if (part === table.tHead) cell.dataset.column = column;
      });
    }
  }
  return copy;
}

// A table that is too wide is shown as bands of its columns, one under another, so that none is cut off or shrunk.
function fold(box, width) {
  const table = box.firstElementChild;
  box.replaceChildren(table);
  table.hidden = false;
  table.style.cssText = "min-width: 0; width: min-content";
  const headings = headingsOf(table);
  const widths = headings.map((cell) => cell.offsetWidth + 1);
  const fits = table.offsetWidth <= width;
  table.style.cssText = "";
  if (fits) return;
  let keys = keyColumns(table);
  const room = () => width - sum(widths.slice(0, keys));
  while (keys > 1 && room() < Math.max(...widths.slice(keys))) keys--;
  // The bands of a plain table share its columns about evenly, so that none stands alone.
  const rest = sum(widths.slice(keys));
  const even = table.matches(".tiles") ? Infinity : rest / Math.ceil(rest / room()) + Math.max(...widths.slice(keys));
  const bands = [];
  for (let at = keys, left = 0; at < widths.length; left -= widths[at++]) {
    // A panel of tiles stays together where a band can hold it.
    const next = headings.findIndex((cell, other) => other > at && cell.matches(".first"));
    const panel = headings[at].matches(".first") ? sum(widths.slice(at, next < 0 ? undefined : next)) : 0;
    if (widths[at] > left || (panel > left && panel <= room())) {
      bands.push([...Array(keys).keys()]);
      left = Math.min(room(), even);
    }
    bands.at(-1).push(at);
  }
  box.append(...bands.map((columns) => band(table, columns)));
  table.hidden = bands.length > 0;
}

// A heading that spans a few columns can make a band wider than their sum.
function refold(box) {
  for (const spare of [0, 24, 48]) {
    fold(box, box.foldedTo - spare);
    if (box.scrollWidth <= box.clientWidth) break;
  }
}

function foldTables(width) {
  for (const box of document.querySelectorAll(".bands")) {
    const wanted = box.closest("details:not([open])") ? box.foldedTo : (width ?? box.clientWidth);
    if (wanted === box.foldedTo) continue;
    box.foldedTo = wanted;
    refold(box);
  }
}

// The first click sorts upwards, the second downwards, and the third gives the first order back.
function sort(clicked) {
  const table = wholeTable(clicked);
  const heading = headingsOf(table)[clicked.dataset.column ?? clicked.cellIndex];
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
  const box = table.parentElement;
  if (!table.hidden) return;
  refold(box);
  box.querySelector(`[tabindex][data-column="${heading.cellIndex}"]`).focus({ preventScroll: true });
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

// A selection across a table's rows is copied as whole rows under their headings, so that the columns stay in line.
function copyRows(event) {
  const selection = getSelection();
  const around = selection.rangeCount && selection.getRangeAt(0).commonAncestorContainer;
  const box = around.closest?.("figure, details")?.querySelector(".bands");
  const chosen = [...(box?.querySelectorAll("table:not([hidden]) tr") ?? [])].filter((row) => selection.containsNode(row, true));
  if (chosen.length < 2) return;
  const table = wholeTable(box);
  const places = new Set(chosen.map((row) => row.rowIndex));
  const rows = [...table.tBodies[0].rows].filter((row) => places.has(row.rowIndex));
  const lines = [headings(table), ...rows.map((row) => [...row.cells].map(plain))];
  const safe = lines.map((line) => line.map(disarmed));
  const bare = document.createElement("table");
  for (const line of safe) {
    const row = bare.insertRow();
    for (const text of line) row.appendChild(document.createElement(row.rowIndex ? "td" : "th")).textContent = text;
  }
  event.clipboardData.setData("text/plain", safe.map((line) => line.map(quoted).join("\t")).join("\n"));
  event.clipboardData.setData("text/html", bare.outerHTML);
  event.preventDefault();
}

function copyTable(button) {
  getSelection().selectAllChildren(figureOf(button).querySelector(".bands"));
  const copied = document.execCommand("copy");
  if (copied) getSelection().removeAllRanges();
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function sortBy(event) {
  const heading = event.target.closest?.("th[tabindex]");
  if (heading && (event.key ? event.key === "Enter" : getSelection().isCollapsed)) sort(heading);
}

// A link to a folded figure opens it.
for (const link of document.querySelectorAll("a.source")) {
  link.addEventListener("click", () => (document.getElementById(link.hash.slice(1)).open = true));
}
for (const button of document.querySelectorAll("button.copy")) {
  button.addEventListener("click", () => copyTable(button));
}
document.addEventListener("copy", copyRows);
document.addEventListener("click", sortBy);
document.addEventListener("keydown", sortBy);
document.addEventListener("toggle", () => printing || foldTables(), { capture: true });
addEventListener("resize", () => printing || foldTables());
foldTables();
