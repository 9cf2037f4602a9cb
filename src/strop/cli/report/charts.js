"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

// Children that are strings become text nodes, so no name is ever parsed as markup.
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const section = (title, note, ...children) =>
  html("section", {}, html("h2", {}, title), html("p", {}, note), ...children);
const key = (colour, text) => html("span", { class: `key ${colour}` }, text);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const pair = (...sections) => html("div", { class: "pair" }, sections);
// TensorFlow's converter names a node after all that it merged into it, with semicolons between.
const short = (name) => (name.length > 100 ? name.split(";")[0] : name);
// Layers' names differ at the end, so a narrow cell cuts the start.
const nameCell = (name, title = name) => html("td", { class: "name", title }, html("bdi", {}, short(name)));
const tip = (text) => svg("title", {}, text);
const largest = (numbers, least = 0) => numbers.reduce((a, b) => Math.max(a, b), least);
const smallest = (numbers, most) => numbers.reduce((a, b) => Math.min(a, b), most);
const brief = (n) => (n && Math.abs(n) < 1e-3 ? n.toExponential(1).replace(".0", "") : `${+n.toPrecision(3)}`);

function amount(count, unit) {
  const power = count ? Math.max(-3, Math.min(4, Math.floor(Math.log10(count * 1.0005) / 3))) : 0;
  return `${brief(count / 1000 ** power)} ${["n", "\u00b5", "m", "", "k", "M", "G", "T"][power + 3]}${unit}`;
}

// An axis has a title, ticks with a `label` each, and `share`, which maps a value to 0..1 along it.
function linearAxis(title, most, label = brief, finest = 0) {
  most ||= 1;
  const decade = 10 ** Math.floor(Math.log10(most / 6));
  const step = Math.max(finest, decade * [1, 2, 5, 10].find((factor) => most / (factor * decade) <= 6));
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, i) => i * step);
  return { title, label, ticks, share: (value) => value / most };
}

function logAxis(title, least, most, label = brief) {
  const low = Math.floor(Math.log10(least));
  const span = Math.max(1, Math.ceil(Math.log10(most)) - low);
  const ticks = Array.from({ length: span + 1 }, (_, i) => 10 ** (low + i));
  const share = (value) => Math.max(0, Math.min(1, (Math.log10(value) - low) / span));
  return { title, label, share, ticks: ticks.filter((_, i) => i % Math.ceil(span / 8) === 0), ends: [ticks[0], ticks[span]] };
}

const layerAxis = (count) => linearAxis("layer", count, String, 1);

// `draw(x, y)` gives the marks, from two functions that map values to positions.
function chart(width, height, across, up, draw) {
  const [left, right, top, bottom] = [76, width - 18, 22, height - 38];
  const x = (value) => left + across.share(value) * (right - left);
  const y = (value) => bottom - up.share(value) * (bottom - top);
  const text = (x, y, anchor, content) => svg("text", { x, y, "text-anchor": anchor }, content);
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${up.title} by ${across.title}` },
    up.ticks.map((tick) => svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` })),
    up.ticks.map((tick) => text(left - 8, y(tick) + 4, "end", up.label(tick))),
    across.ticks.map((tick) => text(x(tick), bottom + 17, "middle", across.label(tick))),
    text((left + right) / 2, height - 4, "middle", across.title),
    text(left, 12, "start", up.title),
    draw(x, y),
  );
}
