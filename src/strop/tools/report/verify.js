const size = (difference) => difference.error ?? Infinity; // JSON has no infinity
const departs = (difference) => size(difference) > difference.allowed;
const words = (difference) => difference.problem || `${brief(size(difference))} ${difference.unit}`;

// Errors in steps and errors as a share of the range get a chart each.
function errorChart(layers, unit) {
  const shown = [...layers.keys()].filter((i) => layers[i].alone.unit === unit || layers[i].alone.problem);
  const allowed = largest(shown.map((i) => layers[i].alone.allowed));
  const sizes = shown.flatMap((i) => [size(layers[i].alone), size(layers[i].accumulated)]);
  const most = largest(sizes.filter(Number.isFinite), allowed);
  const title = `largest error (${unit})`;
  const up = unit === "steps" ? linearAxis(title, most + 1, brief, 1) : logAxis(title, 1e-8, 2 * most);
  return chart(1330, 240, layerAxis(layers.length), up, (x, y) => {
    const at = (i, kind) => [x(i + 0.5), y(Math.min(size(layers[i][kind]), unit === "steps" ? most + 1 : Infinity))];
    const dot = (i) => {
      const { op, alone, accumulated } = layers[i];
      const [cx, cy] = at(i, "alone");
      const look = departs(alone) ? { class: "mark red", r: 6 } : { class: "mark blue", r: layers.length > 400 ? 1.5 : 3 };
      return svg("circle", { cx, cy, ...look }, tip(`${op} ${alone.name}\nalone: ${words(alone)}\nin a whole run: ${words(accumulated)}`));
    };
    return [
      svg("path", { class: "curve dashed green", d: `M${x(0)} ${y(allowed)}H${x(layers.length)}` }),
      svg("polyline", { class: "curve orange", points: shown.map((i) => at(i, "accumulated")).join(" ") }),
      ...shown.map(dot),
    ];
  });
}

function listing(summary, heads, rows) {
  const row = ({ cells, bad }) => html("tr", { class: bad ? "red" : "" }, cells.map((cell) => html("td", { title: cell }, cell)));
  const table = html("table", {}, html("tr", {}, heads.map((head) => html("th", {}, head))), rows.map(row));
  const open = rows.some(({ bad }) => bad) ? { open: "" } : {};
  return rows.length ? html("details", open, html("summary", {}, summary), html("div", { class: "scroll" }, table)) : "";
}

function report({ name, status, message, outputs, layers }) {
  const units = [...new Set(layers.map((layer) => layer.alone.unit))].filter(Boolean);
  const keys = [key("blue", "each layer fed the oracle's inputs"), key("red", "departs"), key("orange", "in a whole run"), key("green", "allowed")];
  const outputRows = outputs.map((output) => ({ cells: [output.name, words(output), brief(output.allowed)], bad: departs(output) }));
  const layerRows = layers.map(({ op, alone, accumulated }, i) => ({
    cells: [`${i}: ${op}`, alone.name, words(alone), words(accumulated)],
    bad: departs(alone),
  }));
  return section(
    [html("span", { class: status }, `${status} `), name],
    message,
    units.length ? html("p", {}, keys) : "",
    units.map((unit) => errorChart(layers, unit)),
    listing(`${outputs.length} output(s)`, ["output", "error", "allowed"], outputRows),
    listing(`${layers.length} layer(s)`, ["layer", "tensor", "alone", "in a whole run"], layerRows),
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
