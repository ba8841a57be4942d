// The parts of the page that are text. Each function gives the elements of one.

const LIVE_STATUSES = ["running", "detached"];
const STATUS_BANNERS = {
  died: "The job has died with its controller, and the log has no ending.",
  detached: "The job has no controller, so its log stands still until `roost attach` gives it one.",
};

function runButtons(runs, chosen, choose) {
  return runs.map((run, index) => {
    const colorDot = dot("");
    colorDot.style.background = runColor(index);
    const status = run.status === "reading" ? `reading, ${percent(run.read)}` : run.status;
    const onclick = () => choose(index);
    const button = element("button", { onclick }, colorDot, run.name, " ", faint(status));
    button.setAttribute("aria-pressed", index === chosen);
    return button;
  });
}

function banners({ status, cause, warnings }) {
  const message = status === "stopped" ? cause || "The job stopped." : STATUS_BANNERS[status];
  return [
    ...(message ? [element("p", { className: "banner error" }, message)] : []),
    ...warnings.map((warning) => element("p", { className: "banner" }, warning)),
  ];
}

function tiles(run) {
  const last = (name) => curveOf(run, name)?.last;
  const tile = (title, value, remark) =>
    element("div", { className: "tile" }, faint(title), element("b", {}, value), faint(remark));
  const isLive = LIVE_STATUSES.includes(run.status);
  const age = isLive && run.last_step_time
    ? `last step ${duration(run.now - run.last_step_time)} ago`
    : "";
  const total = run.total === null ? "" : `of ${whole(run.total)}, `;
  const saved = run.checkpoint === null ? "no checkpoint" : `saved at ${whole(run.checkpoint)}`;
  const heldOut = last("eval_loss") == null ? "" : `held out ${precise(last("eval_loss"))}`;
  const unlogged = (name, why) => (last(name) == null ? why : "");
  return [
    tile("Step", whole(run.step), total + saved),
    tile("Loss", precise(last("loss")), heldOut),
    tile("Time", duration(run.now - run.began), age),
    tile("Goodput", percent(run.goodput), `${duration(run.lost)} lost`),
    tile("Faults", whole(run.fault_count), ""),
    tile("Tokens/s", whole(last("tokens_per_second")), unlogged("tokens_per_second", "not logged")),
    tile("MFU", percent(last("mfu")), unlogged("mfu", "peak FLOP/s unknown")),
  ];
}

function table(headings, rows) {
  const row = (tag) => (cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return [element("table", {}, row("th")(headings), ...rows.map(row("td")))];
}

/** `opened` has the ids of the faults whose details are shown, and outlives the table. */
function faultTable(faults, opened) {
  if (faults.length === 0) return [faint("None in this time.")];
  const cause = (fault) => element(
    "details",
    {
      open: opened.has(fault.id),
      ontoggle: ({ target }) => (target.open ? opened.add(fault.id) : opened.delete(fault.id)),
    },
    element("summary", {}, fault.summary),
    faint(fault.place),
    element("pre", {}, fault.detail),
  );
  const back = (fault) =>
    fault.open ? "not yet" : duration(fault.recovered && Math.max(fault.recovered - fault.time, 0));
  return table(
    ["Time", "Step", "Victim", "Kind", "Back after", "Cost", "Cause"],
    faults.map((fault) => [
      clockTime(fault.time), whole(fault.step), fault.victim, fault.kind,
      back(fault), duration(fault.cost), cause(fault),
    ]),
  );
}

function treeItem({ label, state, detail, children }) {
  const remark = [state === "up" ? null : state, detail].filter(Boolean).join(", ");
  const below = children.length > 0 ? element("ul", {}, ...children.map(treeItem)) : null;
  return element("li", {}, dot(state ?? ""), label, " ", faint(remark), below);
}

const eventTable = (events) =>
  table(["Time", "Event", ""], events.map(({ time, event, text }) => [clockTime(time), event, text]));

const cross = () => element("span", {}, element("i", { className: "cross" }, "✕"), " fault");
const timelineLegend = () => [...STATES.map((state) => element("span", {}, dot(state), state)), cross()];
const lossLegend = (hasHeldOut) => [...(hasHeldOut ? [element("span", {}, "○ held out")] : []), cross()];
