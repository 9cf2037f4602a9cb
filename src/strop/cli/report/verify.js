const size = (difference) => difference.error ?? Infinity; // JSON has no infinity
const departs = (difference) => size(difference) > difference.allowed;
const words = ({ problem, error, unit }) =>
  problem || (unit === "steps" && error !== null ? counted(error, "step") : `${brief(error ?? Infinity)} ${unit}`);

// `kind` is "alone" or "accumulated". `draw` gets the layers that are measured in `unit`, and where each lies.
function errorChart(layers, unit, kind, draw) {
  const shown = [...layers.keys()].filter((i) => layers[i].alone.unit === unit || layers[i].alone.problem);
  const allowed = largest(shown.map((i) => layers[i].alone.allowed));
  const most = largest(shown.map((i) => size(layers[i][kind])).filter(Number.isFinite), allowed);
  const title = `largest error (${unit})`;
  const up = unit === "steps" ? linearAxis(title, most + 1, brief, 1) : logAxis(title, 1e-8, 2 * most);
  return chart(640, 260, layerAxis(layers.length), up, (x, y) => {
    const at = (i) => [x(i + 0.5), y(Math.min(size(layers[i][kind]), unit === "steps" ? most + 1 : Infinity))];
    return draw(shown, at, `M${x(0)} ${y(allowed)}H${x(layers.length)}`);
  });
}

function aloneChart(layers, unit) {
  return errorChart(layers, unit, "alone", (shown, at, limit) => {
    const dot = (i) => {
      const { op, alone, accumulated } = layers[i];
      const [cx, cy] = at(i);
      const look = departs(alone) ? { class: "mark red", r: 6 } : { class: "mark blue", r: layers.length > 200 ? 1.5 : 3 };
      return svg("circle", { cx, cy, ...look }, tip(`${op} ${alone.name}\nalone: ${words(alone)}\nin a whole run: ${words(accumulated)}`));
    };
    return [svg("path", { class: "curve dashed green", d: limit }), ...shown.map(dot)];
  });
}

const runChart = (layers, unit) =>
  errorChart(layers, unit, "accumulated", (shown, at) => svg("polyline", { class: "curve orange", points: shown.map(at).join(" ") }));

// Errors in steps and errors as a share of the range get a chart each.
function charts(layers) {
  const units = [...new Set(layers.map((layer) => layer.alone.unit))].filter(Boolean);
  if (!units.length) return "";
  const keys = [key("blue", "agrees"), key("red", "departs"), key("green", "allowed")];
  return pair(
    section("Each layer alone, fed the oracle's inputs", keys, units.map((unit) => aloneChart(layers, unit))),
    section("In a whole run", "Rounding adds up from layer to layer, so correct kernels drift too.", units.map((unit) => runChart(layers, unit))),
  );
}

// A row is a tensor's name and further cells. `noun` heads the names.
function listing(noun, heads, rows) {
  const row = ({ name, cells, bad }) => html("tr", { class: bad ? "red" : "" }, nameCell(name), cells.map((cell) => html("td", { title: cell }, cell)));
  const head = html("tr", {}, html("th", { style: "width: 45%" }, noun), heads.map((title) => html("th", {}, title)));
  const open = data.length === 1 || rows.some(({ bad }) => bad) ? { open: "" } : {};
  const box = html("div", { class: "scroll" }, html("table", {}, head, rows.map(row)));
  return rows.length ? html("details", open, html("summary", {}, counted(rows.length, noun)), box) : "";
}

function report({ name, status, message, outputs, layers }) {
  const outputRows = outputs.map((output) => ({ name: output.name, cells: [words(output), brief(output.allowed)], bad: departs(output) }));
  const layerRows = layers.map(({ op, alone, accumulated }, i) => ({
    name: alone.name,
    cells: [`${i}: ${op}`, words(alone), words(accumulated)],
    bad: departs(alone),
  }));
  return section(
    [html("span", { class: status }, `${status} `), name],
    message,
    charts(layers),
    listing("output", ["error", "allowed"], outputRows),
    listing("layer", ["operator", "alone", "in a whole run"], layerRows),
  );
}

const failed = data.filter((verdict) => !verdict.passed);
document.body.append(
  html("p", {}, `${data.length - failed.length} of ${data.length} passed`),
  ...[...failed, ...data.filter((verdict) => verdict.passed)].map(report),
);
for (const box of document.querySelectorAll(".scroll:has(.red)")) {
  box.scrollTop = box.querySelector(".red").offsetTop - 72;
}
