// On a touch screen a drag scrolls the page, and does not zoom the chart under the finger.
const touch = matchMedia("(hover: none)").matches;
const saveButton = { name: "save", title: "Save as SVG", icon: Plotly.Icons.camera, click: save };
const config = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  displayModeBar: touch ? false : "hover",
  modeBarButtons: [["resetScale2d", saveButton]],
};

const figureOf = (element) => element.closest("figure, details");

// One legend serves all of a figure's panels.
function visible(chart, traces) {
  const keys = figureOf(chart).querySelectorAll('[aria-pressed="false"]');
  const hidden = [...keys].map((key) => key.dataset.key);
  return traces.map((trace) => !trace.meta?.some((key) => hidden.includes(key)));
}

function draw(chart, size = {}) {
  const { data, layout } = JSON.parse(chart.querySelector("script").textContent);
  visible(chart, data).forEach((shown, at) => (data[at].visible = shown));
  return Plotly.newPlot(chart, data, { ...layout, ...size, dragmode: touch ? false : "zoom" }, config);
}

// A chart that is folded away has no width yet, so it waits until it is opened.
async function drawCharts() {
  for (const chart of document.querySelectorAll(".chart")) {
    if (chart.data || chart.closest("details:not([open])")) continue;
    try {
      await draw(chart);
    } catch (error) {
      reportError(error); // The other charts still draw.
    }
    await new Promise((resolve) => setTimeout(resolve)); // This lets the page paint.
  }
  document.body.dataset.drawn = "true";
}

// A panel that is still to be drawn reads the legend when its turn comes.
function toggle(button) {
  button.ariaPressed = button.ariaPressed === "false";
  for (const chart of figureOf(button).querySelectorAll(".chart")) {
    if (chart.data) Plotly.restyle(chart, { visible: visible(chart, chart.data) });
  }
}

// The page holds a chart's title, legend and scale of colours, so a saved chart needs its own.
function save(chart) {
  const { title, source, filename } = JSON.parse(chart.querySelector("script").textContent).saved;
  const legend = figureOf(chart).querySelector(".legend") !== null;
  const data = chart.data.map((trace) => ({ ...trace, showscale: trace.type === "heatmap" }));
  const layout = {
    ...chart.layout,
    title: { text: title, subtitle: { text: source }, x: 0.01, font: { size: 15, color: "#1f2933" } },
    showlegend: legend,
    legend: { tracegroupgap: 0 },
    margin: { l: 16, r: 24, t: 72, b: 16 },
  };
  const names = legend ? data.filter((trace) => trace.showlegend !== false).length : 0;
  const height = Math.max(chart.clientHeight + 80, 140 + 20 * names);
  return Plotly.downloadImage({ data, layout }, { format: "svg", width: 900, height, filename });
}

for (const button of document.querySelectorAll(".legend button")) {
  button.addEventListener("click", () => toggle(button));
}
document.addEventListener("toggle", drawCharts, { capture: true });
drawCharts();
