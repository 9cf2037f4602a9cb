const { layers, buffers, peaks } = data;
const ROW = 24; // pixels, as in page.css
const LANE = 7;
const MOST_LANES = 14;
const marks = layers.map(() => []);
const details = html("section", { id: "kernel" });

const colour = (layer) => (!layer.macs ? "grey" : layer.integer ? "blue" : "orange");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const caption = (layer) => `${short(layer.name)}\n${layer.kernel}\n${amount(layer.seconds, "s")}`;
const fusedNames = (layer) => layer.fused.filter((name) => name !== layer.name);

function choose(position) {
  const layer = layers[position];
  for (const mark of document.querySelectorAll(".chosen")) mark.classList.remove("chosen");
  for (const mark of marks[position]) mark.classList.add("chosen");
  const work = `${amount(layer.macs, "MAC")}, ${amount(layer.bytes, "B")} read and written`;
  details.replaceChildren(
    html("h2", { title: layer.name }, short(layer.name)),
    html("p", {}, `Layer ${position}, ${layer.kernel}, in region ${layer.region}: ${amount(layer.seconds, "s")}, ${work}, ${percent(layer.of_peak)} of the ${layer.limit} peak`),
    html("p", {}, fusedNames(layer).length ? `Fused with it: ${fusedNames(layer).map(short).join(", ")}` : ""),
    html("pre", {}, data.listings[data.listing_of[position]]),
  );
}

function choosable(position, element) {
  element.classList.add("pick");
  element.addEventListener("click", () => {
    choose(position);
    rows[position].scrollIntoView({ block: "nearest" });
  });
  marks[position]?.push(element);
  return element;
}

const layerMark = (position, tag, geometry) =>
  choosable(position, svg(tag, { class: `mark ${colour(layers[position])}`, ...geometry }, tip(caption(layers[position]))));

function figures() {
  const macs = layers.reduce((sum, layer) => sum + layer.macs, 0);
  const regions = new Set(layers.map((layer) => layer.region)).size;
  const entries = {
    [`a call, on ${counted(data.threads, "thread")}`]: amount(data.seconds, "s"),
    "fused layers": layers.length,
    [regions === 1 ? "region" : "regions"]: regions,
    "of arithmetic": amount(macs, "MAC"),
    overall: amount(macs / data.seconds, "MAC/s"),
    arena: amount(data.arena_bytes, "B"),
  };
  const figure = ([label, value]) => html("p", {}, html("b", {}, `${value}`), label);
  return html("section", { class: "figures" }, Object.entries(entries).map(figure));
}

function timeChart() {
  const up = linearAxis("time", largest(layers.map((layer) => layer.seconds)), (value) => amount(value, "s"));
  return chart(1330, 220, layerAxis(layers.length), up, (x, y) =>
    layers.map(({ seconds }, i) =>
      layerMark(i, "rect", { x: x(i), y: y(seconds), width: Math.max(1, 0.85 * (x(1) - x(0))), height: y(0) - y(seconds) }),
    ),
  );
}

function roofline() {
  const busy = [...layers.keys()].filter((i) => layers[i].macs);
  const intensity = (i) => layers[i].macs / (layers[i].bytes || 1);
  const rate = (i) => layers[i].macs_per_second;
  const highest = Math.max(peaks.integer_macs, peaks.float_macs);
  const across = logAxis("MACs for each byte moved", smallest(busy.map(intensity), 1), largest(busy.map(intensity), highest / peaks.bytes));
  const [start, end] = across.ends;
  const up = logAxis("GMAC/s", smallest(busy.map(rate), start * peaks.bytes), largest(busy.map(rate), highest), (value) => brief(value / 1e9));
  return chart(640, 300, across, up, (x, y) => {
    const roof = (peak, colour) => {
      const d = `M${x(start)} ${y(Math.min(peak, start * peaks.bytes))}L${x(peak / peaks.bytes)} ${y(peak)}H${x(end)}`;
      return svg("path", { class: `curve ${colour}`, d }, tip(amount(peak, "MAC/s")));
    };
    const dot = (i) => layerMark(i, "circle", { cx: x(intensity(i)), cy: y(rate(i)), r: 2.5 + 14 * Math.sqrt(layers[i].share), opacity: 0.6 });
    return [roof(peaks.float_macs, "orange"), roof(peaks.integer_macs, "blue"), ...busy.map(dot)];
  });
}

function arenaChart() {
  const up = linearAxis("offset", largest(buffers.map(({ offset, size }) => offset + size)), (value) => amount(value, "B"), 1);
  return chart(640, 300, layerAxis(layers.length), up, (x, y) =>
    buffers.map(({ offset, size, first, last }) => {
      const box = { x: x(first), y: y(offset + size), width: 0.95 * (x(last + 1) - x(first)), height: y(0) - y(size) };
      const text = `${amount(size, "B")}, from layer ${first} to ${last}\n${layers[first]?.name}`;
      return choosable(first, svg("rect", { class: "mark soft green", ...box }, tip(text)));
    }),
  );
}

// Rows are in running order. An edge that skips rows takes the first free lane beside them.
function edges() {
  const writers = new Map();
  const skips = [];
  const centre = (row) => ROW * (row + 0.5);
  layers.forEach((layer, to) => {
    for (const from of new Set(layer.reads.flatMap((id) => writers.get(id) ?? []))) skips.push([from, to]);
    for (const id of layer.writes) writers.set(id, [...(writers.get(id) ?? []), to]);
  });
  const lanes = [];
  const routes = skips.sort((a, b) => a[0] - b[0]).map(([from, to]) => {
    if (to === from + 1) return [from, to, 0];
    let lane = lanes.findIndex((taken) => taken.to <= from || taken.from === from);
    if (lane < 0) lane = Math.min(lanes.length, MOST_LANES - 1);
    lanes[lane] = { from, to: Math.max(to, lanes[lane]?.to ?? 0) };
    return [from, to, lane + 1];
  });
  const spine = LANE * (lanes.length + 2);
  const path = ([from, to, lane]) => {
    const side = spine - (lane && LANE * (lane + 0.5));
    return `M${spine} ${centre(from)}Q${side} ${centre(from)} ${side} ${centre(from) + 10}V${centre(to) - 10}Q${side} ${centre(to)} ${spine} ${centre(to)}`;
  };
  return svg(
    "svg",
    { class: "edges", width: spine + 10, height: ROW * layers.length },
    svg("path", { class: "curve grey", d: routes.map(path).join("") }),
    layers.map((layer, i) => svg("circle", { class: `mark ${colour(layer)}`, cx: spine, cy: centre(i), r: 4.5 })),
  );
}

const rows = layers.map((layer, i) => {
  const fused = fusedNames(layer);
  const numbers = [fused.length + 1, layer.region, amount(layer.seconds, "s"), percent(layer.share), percent(layer.of_peak)];
  const row = html(
    "tr",
    { class: i && layers[i - 1].region !== layer.region ? "region" : "", tabindex: 0, focus: () => choose(i) },
    html("td"),
    html("td", { class: "number grey" }, `${i}`),
    nameCell(layer.name, [layer.name, ...fused].join("\n")),
    html("td", { title: layer.kernel }, layer.kernel),
    numbers.map((number) => html("td", { class: "number" }, `${number}`)),
  );
  return choosable(i, row);
});

function search(event) {
  const wanted = event.target.value.toLowerCase();
  const matches = layers.map((layer) => [layer.name, layer.kernel, ...layer.fused].join("\n").toLowerCase().includes(wanted));
  rows.forEach((row, i) => row.classList.toggle("unmatched", !matches[i]));
  if (wanted) rows[matches.indexOf(true)]?.scrollIntoView({ block: "nearest" });
}

function graph() {
  const drawing = edges();
  const head = html(
    "tr",
    {},
    html("th", { style: `width: ${drawing.getAttribute("width")}px` }),
    html("th", { class: "number", style: "width: 48px" }, "#"),
    html("th", {}, "layer"),
    html("th", { style: "width: 21%" }, "kernel"),
    ["nodes", "region"].map((title) => html("th", { class: "number", style: "width: 60px" }, title)),
    ["time", "share", "of peak"].map((title) => html("th", { class: "number" }, title)),
  );
  return section(
    "Graph",
    "A row is a fused group of nodes, and a rule starts a region. Click a row or a mark for its assembly.",
    html("input", { type: "search", placeholder: "Find a layer or a kernel", input: search }),
    html("div", { class: "scroll" }, html("table", {}, head, rows), drawing),
  );
}

document.body.append(
  figures(),
  section("Time per layer", [key("blue", "computed in integers"), key("orange", "computed in floats"), key("grey", "no multiply-accumulates")], timeChart()),
  pair(
    section("Roofline", "Lines are this machine's measured peaks. Larger dots take more of the time.", roofline()),
    section("Arena over time", "A box is a buffer, for as long as it is in use. Threads' scratch lies above.", arenaChart()),
  ),
  html("div", { class: "pair wide" }, graph(), details),
);
const times = layers.map((layer) => layer.seconds);
if (layers.length) choose(times.indexOf(largest(times)));
