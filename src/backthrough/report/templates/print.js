// No script runs once the browser has laid out the paper, so everything is made to fit its width beforehand.
const paper = parseFloat(getComputedStyle(document.body).getPropertyValue("--paper"));
const unfolded = [];
let printing = false;

function fitToPaper() {
  printing = true;
  for (const details of document.querySelectorAll("details:not([open])")) {
    details.open = true;
    unfolded.push(details);
  }
  foldTables(paper);
  for (const chart of document.querySelectorAll(".chart")) {
    const size = { width: Math.floor(paper / chart.closest(".panels").style.getPropertyValue("--across")) };
    if (chart.data) Plotly.relayout(chart, size);
    else draw(chart, size);
  }
}

function fitToScreen() {
  printing = false;
  for (const chart of document.querySelectorAll(".chart")) {
    delete chart.layout.width;
    Plotly.relayout(chart, { autosize: true });
  }
  for (const details of unfolded.splice(0)) details.open = false;
  foldTables();
}

addEventListener("beforeprint", fitToPaper);
addEventListener("afterprint", fitToScreen);
