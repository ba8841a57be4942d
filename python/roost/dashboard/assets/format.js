// Numbers and times as people read them, and the one way in which text gets into the page.
"use strict";

/** Strings among the children become text nodes, so nothing from a log is ever parsed. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

const byId = (id) => document.getElementById(id);
const faint = (text) => element("span", { className: "faint" }, text);
const dot = (state) => element("span", { className: `dot ${state}` });

const ABSENT = "–";
const orAbsent = (format) => (value) => (value == null ? ABSENT : format(value));
const whole = orAbsent((value) => Math.round(value).toLocaleString("en-US"));
const percent = orAbsent((value) => `${(100 * value).toFixed(1)}%`);
const precise = orAbsent((value) => String(Number(value.toPrecision(5))));

const duration = orAbsent((seconds) => {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  const hours = Math.floor(minutes / 60);
  if (hours < 24) return `${hours} h ${minutes % 60} min`;
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

/** Gives a time in the reader's zone, in the form that Plotly takes. */
function localTime(seconds) {
  const date = new Date(seconds * 1000);
  const shifted = new Date(date - date.getTimezoneOffset() * 60000);
  return shifted.toISOString().slice(0, -1).replace("T", " ");
}

const clockTime = (seconds) => localTime(seconds).slice(5, 19);

/** Plotly leaves out the parts of a time that are zero. */
function secondsOf(text) {
  const [day, time = "00:00"] = text.split(" ");
  return new Date(`${day}T${time}`) / 1000;
}
