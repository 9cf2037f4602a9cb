const percent = (share) => (share === null ? "\u221e" : `${brief(100 * share)}%`); // JSON has no infinity
const colour = (layer) => (layer.type === "float32" ? "orange" : "blue");
const figure = (value, note) => html("p", {}, html("b", {}, value), note);
const change = (pair, unit, what) => (pair ? figure(amount(pair[1], unit), `${what}, from ${amount(pair[0], unit)}`) : "");

function table(noun, heads, rows) {
  const head = html("tr", {}, html("th", { style: "width: 40%" }, noun), heads.map((title) => html("th", {}, title)));
  const row = ([name, ...cells]) => html("tr", {}, nameCell(name), cells.map((cell) => html("td", {}, cell)));
  return html("div", { class: "scroll" }, html("table", {}, head, rows.map(row)));
}

// A bar for each layer's `measure`, on a scale of three decades.
function layerChart(measure, title) {
  const most = largest(data.layers.map((layer) => layer[measure] ?? 0), 1e-6);
  return chart(1280, 260, layerAxis(data.layers.length), logAxis(title, most / 100, most, percent), (x, y) =>
    data.layers.map((layer, i) => {
      const top = y(layer[measure] ?? Infinity);
      const box = { x: x(i), y: top - 2, width: 0.85 * (x(1) - x(0)), height: y(0) - top + 2, class: `mark ${colour(layer)}` };
      return svg("rect", box, tip(`${layer.op} ${layer.name}\n${layer.type}: ${percent(layer[measure])}`));
    }),
  );
}

function layerSections() {
  const measured = data.layers.some((layer) => layer.accumulated !== null);
  const keys = [key("blue", "integer"), key("orange", "float")];
  const note = measured ? "The error that its result has beyond that of its inputs. " : "The worst output's error if only this layer's result is rounded. ";
  const worst = data.layers.filter((layer) => layer.error !== 0).sort((a, b) => (b.error ?? Infinity) - (a.error ?? Infinity));
  return [
    section("What each layer loses", [note, ...keys], layerChart("error", "error")),
    measured ? section("In a whole run", "The error of each layer's result.", layerChart("accumulated", "error")) : "",
    section("Layers that lose most", "", table("layer", ["operator", "type", "error"], worst.map((x) => [x.name, x.op, x.type, percent(x.error)]))),
  ];
}

const outputRow = ({ name, error, decibels, largest, top_class }) =>
  [name, percent(error), decibels?.toFixed(1) ?? "", brief(largest ?? Infinity), top_class === null ? "" : percent(top_class)];
const judged = `On ${counted(data.samples, "sample")}${data.held_out ? " that were held out" : ""}.`;
document.body.append(
  html("section", { class: "figures" },
    data.outputs.length ? figure(percent(data.error), "error of the worst output") : "",
    change(data.sizes, "B", "size"),
    change(data.seconds, "s", "time in strop"),
  ),
  data.outputs.length ? section("Outputs", judged, table("output", ["error", "dB", "largest", "same top class"], data.outputs.map(outputRow))) : "",
  ...(data.layers.length ? layerSections() : []),
);
