// Whatever comes from the user or the model enters the page as a text node, never as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { layers, heads, pieces } = data;
const CELL = 22, MARGIN = 40, AXIS = 26;
const SIGNED = [[0, 90, 160], [247, 247, 247], [200, 80, 0]];
const RISING = [[255, 255, 229], [65, 182, 196], [8, 29, 88]];
const GATED = [[230, 159, 0], [247, 247, 247]];
const GLOW = [[230, 40, 140], [255, 140, 0], [255, 240, 60]];
const MAPS = [
  { name: "visual", section: "effects", ramp: SIGNED, title: "Δvis: how far the visual route raised the token's log-probability" },
  { name: "text", section: "effects", ramp: SIGNED, title: "Δtxt: the same for the text route" },
  { name: "vri", section: "effects", ramp: RISING, title: "VRI: the visual route's share of the two" },
  { name: "attention", section: "effects", ramp: RISING, title: "VAR: the share of attention on the photo" },
  { name: "gates", section: "gating", ramp: GATED, title: "Text gates, and conflicts A and B" },
  { name: "visual_gates", section: "gating", ramp: GATED, title: "Visual gates" },
];
const arrays = {};
const doubtful = new Set(data.marks.flatMap((mark) => mark.steps));
const struck = data.taken_back.map((text, at) => text ?? data.replaced[at]);
const cursor = { layer: 0, head: 0, isPinned: false };
let step = 0;

function element(tag, parent, text = "") {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

async function inflated(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Each number is the upper three bytes of a float32. All first bytes come first, and so on.
function floats(planes) {
  const count = planes.length / 3;
  const bits = (_, at) => (planes[at] << 8) | (planes[count + at] << 16) | (planes[2 * count + at] << 24);
  return new Float32Array(Int32Array.from({ length: count }, bits).buffer);
}

const vri = (visual, text) => Math.abs(visual) / (Math.abs(visual) + Math.abs(text) + 1e-8);
const conflictAt = (layer, head) => ["", "A", "B"][valueAt("conflicts", layer, head)];
const cells = () => layers.flatMap((_, layer) => Array.from({ length: heads }, (_, head) => [layer, head]));
const quoted = (piece) => JSON.stringify(piece).replace(/^" /, '"\u00a0');
const clamped = (value, most) => Math.min(Math.max(value, 0), most);
const digits = (value) => (value === 0 ? "0" : value.toPrecision(3));
// A gate that is not 1 must never read as 1.
const gateText = (gate) => (gate === 1 ? "1" : gate.toPrecision(digits(gate) === "1.00" ? 6 : 3));

function valueAt(name, layer, head) {
  if (name === "vri") return vri(valueAt("visual", layer, head), valueAt("text", layer, head));
  return arrays[name][(step * layers.length + layer) * heads + head];
}

function colour(ramp, share) {
  const at = clamped(share || 0, 1) * (ramp.length - 1), low = Math.min(Math.floor(at), ramp.length - 2);
  return ramp[low].map((start, channel) => start + (ramp[low + 1][channel] - start) * (at - low));
}

function drawMap({ name, ramp, canvas, ends }) {
  const pen = canvas.getContext("2d"), signed = ramp === SIGNED, ink = getComputedStyle(canvas).color;
  const most = signed ? Math.max(1e-30, ...cells().map((cell) => Math.abs(valueAt(name, ...cell)))) : 1;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { font: "17px system-ui, sans-serif", textAlign: "center", textBaseline: "middle", strokeStyle: "#7a4b00", lineWidth: 2 });
  for (const [layer, head] of cells()) {
    const value = valueAt(name, layer, head) / most, x = MARGIN + layer * CELL, y = head * CELL;
    // A few heads dwarf the rest, so signed maps show square roots.
    pen.fillStyle = `rgb(${colour(ramp, signed ? (1 + Math.sign(value) * Math.sqrt(Math.abs(value))) / 2 : value)})`;
    pen.fillRect(x, y, CELL, CELL);
    if (ramp === GATED && value !== 1) pen.strokeRect(x + 1, y + 1, CELL - 2, CELL - 2);
    pen.fillStyle = "#1a1a1a";
    if (name === "gates") pen.fillText(conflictAt(layer, head), x + CELL / 2, y + CELL / 2 + 1);
    pen.fillStyle = ink;
    if (!head && layer % 4 === 0) pen.fillText(layers[layer], x + CELL / 2, heads * CELL + 14);
    if (!layer && head % 4 === 0) pen.fillText(head, MARGIN / 2, y + CELL / 2 + 1);
  }
  [ends[0].data, ends[1].data] = signed ? [digits(-most), digits(most)] : [0, 1];
}

// Each line holds the numbers of one pass through the model.
function readOut() {
  const { layer, head, isPinned } = cursor, at = (name) => valueAt(name, layer, head);
  const title = `Layer ${layers[layer]}, head ${head}${isPinned ? " (pinned)" : ""}`;
  const effects = (visual, text) => `Δvis ${digits(visual)}, Δtxt ${digits(text)}, VRI ${digits(vri(visual, text))}`;
  const conflict = conflictAt(layer, head) ? `, conflict ${conflictAt(layer, head)}` : "";
  const gates = `text gate ${gateText(at("gates"))}, visual gate ${gateText(at("visual_gates"))}`;
  const proposal = quoted(data.replaced[step] ?? pieces[step]);
  const seen = `${title}, for ${proposal}: ${effects(at("proposal_visual"), at("proposal_text"))}${conflict}, ${gates}.`;
  byId("effects").querySelector(".readout").textContent = `${title}: ${effects(at("visual"), at("text"))}, VAR ${digits(at("attention"))}.`;
  byId("gating").querySelector(".readout").textContent = data.gated_layers.includes(layers[layer]) ? seen : `${title}: outside the method's layers.`;
  for (const { canvas, marker } of MAPS) {
    const across = (pixels) => `${(100 * pixels) / canvas.width}%`, down = (pixels) => `${(100 * pixels) / canvas.height}%`;
    Object.assign(marker.style, { left: across(MARGIN + layer * CELL), top: down(head * CELL), width: across(CELL), height: down(CELL) });
  }
}

function drawOverlay() {
  const [rows, columns] = data.grid, canvas = byId("overlay"), isLit = byId("lit").checked;
  const strength = data.grounding[step] / Math.max(...data.grounding), pixels = new ImageData(columns, rows);
  arrays.sources.subarray(step * rows * columns, (step + 1) * rows * columns).forEach((byte, at) => {
    const value = (byte / 255) * strength;
    pixels.data.set([...colour(GLOW, value), 230 * Math.min(1.5 * value, 1)], 4 * at);
  });
  Object.assign(canvas, { width: columns, height: rows, hidden: !isLit });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  byId("frame").classList.toggle("lit", isLit);
  byId("where").textContent = data.places[step];
}

function fillTable(side) {
  byId(side).replaceChildren();
  for (const [piece, chance] of data[side][step]) {
    const row = element("tr", byId(side)), share = `${(100 * chance).toFixed(1)}%`;
    element("td", row, quoted(piece));
    element("td", row, share).style.setProperty("--share", share);
  }
}

function choose(next) {
  const tokens = byId("answer").children;
  for (const [at, chosen] of [[step, false], [next, true]]) {
    Object.assign(tokens[at], { ariaSelected: chosen, tabIndex: chosen ? 0 : -1 });
  }
  step = next;
  const doubt = doubtful.has(step) ? " It is part of a doubtful word." : "";
  byId("chosen").textContent = `Token ${step + 1}, ${quoted(pieces[step])}`;
  byId("scores").textContent = `Probability ${digits(100 * data.probabilities[step])}%, grounding ${digits(data.grounding[step])}.${doubt}`;
  ["before", "after"].forEach(fillTable);
  const replaced = data.replaced[step] === null ? "" : ` It replaced ${quoted(data.replaced[step])}.`;
  byId("action").textContent = data.actions[step] + replaced;
  if (data.grid) drawOverlay();
  MAPS.forEach(drawMap);
  readOut();
}

function goTo(next) {
  choose(next);
  const token = byId("answer").children[step];
  token.focus({ preventScroll: true });
  token.scrollIntoView({ block: "nearest" });
}

function moveCursor(layer, head, isPinned) {
  Object.assign(cursor, { layer: clamped(layer, layers.length - 1), head: clamped(head, heads - 1), isPinned });
  readOut();
}

function addMap(map) {
  const figure = element("figure", byId(map.section).querySelector(".maps")), scale = element("span", element("figcaption", figure, map.title));
  const bar = Object.assign(document.createElement("i"), { className: "ramp" });
  bar.style.background = `linear-gradient(90deg, ${map.ramp.map((rgb) => `rgb(${rgb})`)})`;
  map.ends = [new Text(), new Text()];
  scale.append(map.ends[0], bar, map.ends[1]);
  figure.hidden = map.name === "visual_gates" && arrays.visual_gates.every((gate) => gate === 1);
  const plot = Object.assign(element("div", figure), { className: "plot" }), canvas = (map.canvas = element("canvas", plot));
  map.marker = Object.assign(element("div", plot), { className: "cursor" });
  const ariaLabel = `${map.title}. The arrow keys read out each head.`;
  Object.assign(canvas, { width: MARGIN + layers.length * CELL, height: heads * CELL + AXIS, tabIndex: 0, role: "application", ariaLabel });
  const cellAt = (event) => {
    const zoom = canvas.width / canvas.clientWidth;
    return [Math.floor((event.offsetX * zoom - MARGIN) / CELL), Math.floor((event.offsetY * zoom) / CELL)];
  };
  canvas.onpointermove = (event) => {
    if (!cursor.isPinned) moveCursor(...cellAt(event), false);
  };
  canvas.onclick = (event) => {
    const [layer, head] = cellAt(event);
    moveCursor(layer, head, !(cursor.isPinned && layer === cursor.layer && head === cursor.head));
  };
  canvas.onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], Escape: [0, 0] }[event.key];
    if (!move) return;
    event.preventDefault();
    moveCursor(cursor.layer + move[0], cursor.head + move[1], event.key !== "Escape");
    map.marker.scrollIntoView({ block: "nearest" });
  };
}

function addAnswer() {
  const answer = byId("answer"), visible = (text) => text.replaceAll("\n", "↵\n") || "▫";
  pieces.forEach((piece, at) => {
    const token = Object.assign(element("span", answer), { role: "option", tabIndex: -1, onclick: () => goTo(at) });
    if (struck[at] === null) {
      token.append(visible(piece));
    } else { // The space goes first, so that the struck token touches the one that took its place.
      token.append(piece.startsWith(" ") || struck[at].startsWith(" ") ? " " : "");
      element("del", token, struck[at].replaceAll("\n", "↵").trim() || "▫");
      token.append(visible(piece.replace(/^ /, "")));
    }
    token.classList.toggle("doubtful", doubtful.has(at));
    if (doubtful.has(at)) token.setAttribute("aria-description", "doubtful");
  });
  answer.onkeydown = (event) => {
    const last = pieces.length - 1;
    const next = { ArrowLeft: step - 1, ArrowUp: step - 10, ArrowRight: step + 1, ArrowDown: step + 10, Home: 0, End: last }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    goTo(clamped(next, last));
  };
  byId("struck").hidden = struck.every((piece) => piece === null);
}

function addMarks() {
  const count = data.marks.length;
  byId("marks").textContent = ["No word is marked as doubtful.", "1 word is doubtful:"][count] ?? `${count} words are doubtful:`;
  for (const mark of data.marks) element("button", byId("marks"), mark.text).onclick = () => goTo(mark.steps[0]);
  byId("basis").textContent = data.basis;
}

async function start() {
  for (const [name, packed] of Object.entries(data.floats)) arrays[name] = floats(await inflated(packed));
  for (const [name, packed] of Object.entries(data.bytes)) arrays[name] = await inflated(packed);
  byId("about").textContent = data.about;
  byId("prompt").textContent = data.prompt;
  byId("photo").src = data.photo;
  byId("supplied").hidden = !data.is_supplied;
  byId("after").parentElement.hidden = data.is_supplied;
  if (data.grid) {
    const [left, top, right, bottom] = data.box.map((share) => 100 * share);
    Object.assign(byId("overlay").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    byId("lit").onchange = drawOverlay;
  } else {
    byId("lit").closest("p").textContent = "This model's visual tokens cannot be laid back on the photo.";
  }
  MAPS.forEach(addMap);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => MAPS.forEach(drawMap);
  addMarks();
  addAnswer();
  choose(0);
}

start();
