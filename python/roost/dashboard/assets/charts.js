// The charts. Each draws what it is given, and calls `onZoom` with each new range.

const RUN_COLORS = ["#3572e0", "#e07b28", "#8d5bd4", "#14a0a8", "#cc4f9a", "#86922a", "#8a6a4d"];
const STATES = ["training", "starting", "healing", "dead"];
const KNOWN_CURVES = new Map([
  ["grad_norm", { title: "Gradient norm" }],
  ["lr", { title: "Learning rate", axis: { tickformat: ".2~e" } }],
  ["tokens_per_second", { title: "Tokens/s", axis: { tickformat: "~s", rangemode: "tozero" } }],
  ["mfu", { title: "MFU", axis: { tickformat: ".1~%", rangemode: "tozero" } }],
  ["memory", { title: "Memory", axis: { tickformat: "~s", ticksuffix: "B", rangemode: "tozero" } }],
]);

const runColor = (index) => RUN_COLORS[index % RUN_COLORS.length];
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const curveOf = (run, name) => run.curves.find((curve) => curve.name === name);

/** Escapes a label, since Plotly interprets some tags and entities in it. */
const escaped = (text) => text.replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);

function axis(more) {
  const line = themed("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ...more };
}

function draw(target, traces, layout, onZoom) {
  const isNew = !target.layout;
  const common = {
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: "system-ui, sans-serif", size: 11, color: themed("faint") },
    paper_bgcolor: themed("card"),
    plot_bgcolor: themed("card"),
    hoverlabel: { namelength: -1 },
    showlegend: false,
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
  const drawn = Plotly.react(target, traces, { ...common, ...layout }, config);
  if (isNew) {
    target.on("plotly_doubleclick", () => onZoom(null));
    target.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) {
        onZoom([...target.layout.xaxis.range].sort((a, b) => (a < b ? -1 : 1)));
      }
    });
  }
  return drawn;
}

/** Keeps only the points in the range and their two neighbours, so that the y axis fits them. */
function within(x, y, range) {
  if (!range) return { x, y };
  const keeps = (_, i) => (x[i + 1] ?? x[i]) >= range[0] && (x[i - 1] ?? x[i]) <= range[1];
  return { x: x.filter(keeps), y: y.filter(keeps) };
}

/** Makes markers along the top edge, on an axis of their own. */
function topMarkers(steps, text, marker) {
  const y = steps.map(() => 0.97);
  return { x: steps, y, yaxis: "y2", mode: "markers", marker, text, hoverinfo: "text" };
}

function curveTraces(run, index, name, range) {
  const curve = curveOf(run, name);
  if (!curve) return [];
  const color = runColor(index);
  const isHeldOut = name === "eval_loss";
  const points = within(curve.x, curve.y, range);
  const traces = [{
    ...points,
    name: escaped(run.name) + (isHeldOut ? ", held out" : ""),
    mode: points.x.length < (isHeldOut ? 60 : 2) ? "markers" : "lines",
    line: { color, width: curve.mean_x ? 1 : 1.4, dash: isHeldOut ? "dot" : "solid" },
    marker: { color: themed("card"), size: 7, line: { color, width: 2 } },
    cliponaxis: Boolean(range),
    opacity: curve.mean_x ? 0.4 : 1,
    hovertemplate: "step %{x:,}: %{y:.5~g}",
  }];
  if (curve.mean_x) {
    const means = within(curve.mean_x, curve.mean_y, range);
    traces.push({ ...means, mode: "lines", line: { color, width: 1.6 }, hoverinfo: "skip" });
  }
  if (curve.non_finite.length > 0) {
    const text = curve.non_finite.map((step) => `step ${whole(step)}: not finite`);
    traces.push(topMarkers(curve.non_finite, text, { symbol: "triangle-up", color, size: 8 }));
  }
  return traces;
}

const faultMarker = () => ({
  symbol: "x-thin", size: 7, line: { color: themed("dead"), width: 2 },
});
const faultLabel = (fault) => escaped(`${fault.victim}: ${fault.kind}, cost ${duration(fault.cost)}`);

function drawCurves(target, runs, names, { range, yaxis, faults = [], onZoom }) {
  const traces = names.flatMap((name) =>
    runs.flatMap((run, index) => curveTraces(run, index, name, range)));
  if (faults.length > 0) {
    traces.push(topMarkers(faults.map((fault) => fault.step), faults.map(faultLabel), faultMarker()));
  }
  const ends = traces.map((trace) => trace.x.at(-1) ?? 0);
  const last = Math.max(1, ...ends, ...runs.map((run) => run.step));
  const title = names.length > 1 ? { text: "step", standoff: 4 } : undefined;
  return draw(target, traces, {
    xaxis: axis({ range: range ? [...range] : [0, last * 1.01], title }),
    yaxis: axis({ fixedrange: true, ...yaxis }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  }, onZoom);
}

function stateTrace(run, state) {
  const spans = run.timeline.flatMap(({ replica, spans }) =>
    spans.filter((span) => span[2] === state).map(([start, end]) => ({ replica, start, end })));
  const color = themed(state);
  return {
    type: "bar",
    orientation: "h",
    base: spans.map((span) => localTime(span.start)),
    x: spans.map((span) => 1000 * (span.end - span.start)),
    y: spans.map((span) => span.replica),
    width: 0.62,
    // The outline keeps a span of some milliseconds visible in a run of days.
    marker: { color, line: { color, width: state === "training" ? 0 : 1 } },
    hovertext: spans.map((span) =>
      `replica ${span.replica}: ${state} for ${duration(span.end - span.start)}`),
    hoverinfo: "text",
  };
}

function drawTimeline(target, run, index, { range, onZoom }) {
  const count = 1 + Math.max(0, ...run.timeline.map((row) => row.replica));
  const top = -Math.max(0.85, count / 12); // The row for faults of no replica.
  const { x, y } = run.participants;
  const participants = {
    x: [...x, Math.max(run.now, x.at(-1) ?? 0)].map(localTime),
    y: [...y, y.at(-1) ?? 0],
    yaxis: "y2",
    mode: "lines",
    line: { shape: "hv", color: runColor(index), width: 1.4 },
    fill: "tozeroy",
    fillcolor: `${runColor(index)}22`,
    hovertemplate: "%{y} taking part<extra></extra>",
  };
  const faults = {
    x: run.faults.map((fault) => localTime(fault.time)),
    y: run.faults.map((fault) => (fault.replica === null ? top : fault.replica - 0.43)),
    mode: "markers",
    marker: faultMarker(),
    text: run.faults.map(faultLabel),
    hoverinfo: "text",
  };
  const title = (text) => ({ text, standoff: 6 });
  const dtick = (most) => Math.ceil(count / most);
  const ticks = run.timeline.map((row) => row.replica).filter((each) => each % dtick(16) === 0);
  const hasOthers = run.faults.some((fault) => fault.replica === null);
  target.style.height = `${Math.min(Math.max(300, 140 + 10 * count), 640)}px`;
  return draw(target, [...STATES.map((state) => stateTrace(run, state)), faults, participants], {
    barmode: "overlay",
    height: target.clientHeight,
    xaxis: axis({ type: "date", range: (range ?? [run.began, run.now]).map(localTime) }),
    yaxis: axis({
      domain: [0, 0.7], range: [count - 0.5, top * 1.3], title: title("replica"),
      tickvals: hasOthers ? [...ticks, top] : ticks, ticktext: [...ticks, "other"],
      showgrid: false, fixedrange: true,
    }),
    yaxis2: axis({
      domain: [0.73, 1], range: [0, count * 1.1], title: title("taking part"),
      dtick: dtick(2), fixedrange: true,
    }),
  }, (times) => onZoom(times && times.map(secondsOf)));
}
