// Holds what the reader has chosen, and keeps the page up to date. A report has its data built in.

const POLL_MILLISECONDS = 2000;
const builtIn = JSON.parse(byId("views").textContent);
const page = { runs: builtIn ?? [], chosen: 0, steps: null, time: null, opened: new Set() };
const smallCharts = new Map();
const shown = new Map();

/** Leaves a part alone while its data is the same, so that a selection in it survives. */
function fill(id, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(id) !== key) {
    shown.set(id, key);
    byId(id).replaceChildren(...build(data));
  }
}

function choose(index) {
  Object.assign(page, { chosen: index, opened: new Set() });
  zoomer("time")(null);
}

const zoomer = (name) => (range) => {
  page[name] = range;
  render();
  if (!builtIn) poll();
};

function renderText(run) {
  const { runs, chosen } = page;
  const { status, cause, warnings } = run;
  document.title = `${runs.map((each) => each.name).join(", ")} · Roost`;
  byId("clock").textContent = `as of ${localTime(run.now).slice(0, 19)}`;
  const headings = runs.map((each) => [each.name, each.status, each.status === "reading" && each.read]);
  fill("runs", [chosen, headings], () => runButtons(runs, chosen, choose));
  fill("banners", { status, cause, warnings }, banners);
  byId("tiles").replaceChildren(...tiles(run));
  fill("loss-legend", runs.some((each) => curveOf(each, "eval_loss")), lossLegend);
  fill("timeline-legend", null, timelineLegend);
  fill("faults", run.faults, (faults) => faultTable(faults, page.opened));
  fill("tree", run.tree, (root) => [treeItem(root)]);
  fill("events", run.events, eventTable);
  fill("settings", run.settings, (settings) => table(["Setting", "Value"], settings));
}

/** Makes a card for each name that has none, and drops those whose name is gone. */
function arrangeSmallCharts() {
  const logged = new Set(page.runs.flatMap((run) => run.curves.map((curve) => curve.name)));
  const names = [...new Set([...KNOWN_CURVES.keys(), ...logged])]
    .filter((name) => logged.has(name) && name !== "loss" && name !== "eval_loss");
  fill("charts", names, () => {
    for (const chart of smallCharts.values()) Plotly.purge(chart);
    smallCharts.clear();
    return names.map((name) => {
      smallCharts.set(name, element("div", { className: "chart" }));
      const title = element("h2", {}, KNOWN_CURVES.get(name)?.title ?? name);
      return element("section", {}, title, smallCharts.get(name));
    });
  });
}

async function render() {
  const { runs, chosen } = page;
  const run = runs[chosen];
  if (!run) return;
  renderText(run);
  arrangeSmallCharts();
  const bySteps = { range: page.steps, onZoom: zoomer("steps") };
  const yaxis = { type: byId("log-scale").checked ? "log" : "linear" };
  await Promise.all([
    drawCurves(byId("loss"), runs, ["loss", "eval_loss"], { ...bySteps, yaxis, faults: run.faults }),
    drawTimeline(byId("timeline"), run, chosen, { range: page.time, onZoom: zoomer("time") }),
    ...[...smallCharts].map(([name, chart]) =>
      drawCurves(chart, runs, [name], { ...bySteps, yaxis: KNOWN_CURVES.get(name)?.axis })),
  ]);
  document.body.dataset.status = run.status;
}

let timer = null;
let polls = 0;
let lastAnswer = "";
let isDragging = false;

async function fetchViews() {
  const ranges = ["steps", "time"].filter((name) => page[name]).map((name) => [name, page[name]]);
  const response = await fetch(`views?${new URLSearchParams(ranges)}`);
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

async function poll() {
  clearTimeout(timer);
  const own = ++polls;
  let answer = lastAnswer;
  let problem = null;
  try {
    if (!document.hidden || !lastAnswer) answer = await fetchViews();
  } catch (error) {
    problem = `This page is not being updated: ${error.message}`;
  }
  if (own !== polls) return; // A zoom has asked again meanwhile.
  Object.assign(byId("offline"), { hidden: !problem, textContent: problem });
  const hasChanged = answer !== lastAnswer && !isDragging;
  if (hasChanged) [lastAnswer, page.runs] = [answer, JSON.parse(answer)];
  const isReading = hasChanged && page.runs.some((run) => run.status === "reading");
  timer = setTimeout(poll, isReading ? 0 : POLL_MILLISECONDS);
  if (hasChanged) await render();
}

// Drawing would end a drag across a chart.
addEventListener("pointerdown", ({ button }) => (isDragging = button === 0), true);
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isDragging = false), true);
byId("log-scale").onchange = render;
matchMedia("(prefers-color-scheme: dark)").onchange = render;
if (builtIn) render();
else poll();
