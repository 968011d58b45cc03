// Whatever comes from the user or the model enters the page as a text node, never as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { layers, heads, pieces } = data;
const CELL = 22, MARGIN = 40;
const SIGNED = [[0, 90, 160], [247, 247, 247], [200, 80, 0]];
const RISING = [[255, 255, 229], [65, 182, 196], [8, 29, 88]];
const MAPS = [
  { name: "visual", title: "Δvis: the visual route's effect", ramp: SIGNED },
  { name: "text", title: "Δtxt: the text route's effect", ramp: SIGNED },
  { name: "vri", title: "VRI: the visual route's share", ramp: RISING },
  { name: "attention", title: "VAR: attention on the photo", ramp: RISING },
  { name: "gates", title: "Text gates, and conflicts A and B", ramp: [[230, 159, 0], [255, 255, 255]] },
];
const arrays = {};
let step = 0, cursor = { layer: 0, head: 0 };

function element(tag, parent, text = "") {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

async function unpack(packed, wide) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const buffer = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  if (!wide) return Float32Array.from(new Uint8Array(buffer), (byte) => byte / 255);
  return new Float32Array(Uint32Array.from(new Uint16Array(buffer), (bfloat) => bfloat << 16).buffer);
}

function valueAt(name, layer, head) {
  if (name !== "vri") return arrays[name][(step * layers.length + layer) * heads + head];
  const [visual, text] = ["visual", "text"].map((route) => Math.abs(valueAt(route, layer, head)));
  return visual / (visual + text + 1e-8);
}

const conflictAt = (layer, head) => ["", "A", "B"][Math.round(valueAt("conflicts", layer, head) * 255)];
const cells = () => layers.flatMap((_, layer) => Array.from({ length: heads }, (_, head) => [layer, head]));
const quoted = (piece) => JSON.stringify(piece);

function colour(ramp, share) {
  const at = Math.min(Math.max(share || 0, 0), 1) * (ramp.length - 1), low = Math.min(Math.floor(at), ramp.length - 2);
  return `rgb(${ramp[low].map((start, channel) => start + (ramp[low + 1][channel] - start) * (at - low))})`;
}

function drawMap({ name, ramp, canvas, ends }) {
  const pen = canvas.getContext("2d"), signed = ramp === SIGNED;
  const most = signed ? Math.max(1e-30, ...cells().map((cell) => Math.abs(valueAt(name, ...cell)))) : 1;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { font: "17px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  for (const [layer, head] of cells()) {
    const value = valueAt(name, layer, head) / most, x = MARGIN + layer * CELL, y = head * CELL;
    // A few heads dwarf the rest, so signed maps show square roots.
    pen.fillStyle = colour(ramp, signed ? (1 + Math.sign(value) * Math.sqrt(Math.abs(value))) / 2 : value);
    pen.fillRect(x, y, CELL, CELL);
    pen.fillStyle = "#1a1a1a";
    if (name === "gates") pen.fillText(conflictAt(layer, head), x + CELL / 2, y + CELL / 2 + 1);
    if (!head && layer % 4 === 0) pen.fillText(layers[layer], x + CELL / 2, heads * CELL + 14);
    if (!layer && head % 4 === 0) pen.fillText(head, MARGIN / 2, y + CELL / 2 + 1);
  }
  Object.assign(pen, { strokeStyle: "#999", lineWidth: 1 }).strokeRect(MARGIN, 0.5, layers.length * CELL - 0.5, heads * CELL);
  Object.assign(pen, { strokeStyle: "#000", lineWidth: 3 }).strokeRect(MARGIN + cursor.layer * CELL + 1, cursor.head * CELL + 1, CELL - 2, CELL - 2);
  [ends[0].data, ends[1].data] = signed ? [(-most).toPrecision(2), most.toPrecision(2)] : [0, 1];
}

function drawMaps() {
  MAPS.forEach(drawMap);
  const [visual, text, vri, attention, gate] = MAPS.map(({ name }) => valueAt(name, cursor.layer, cursor.head));
  const conflict = conflictAt(cursor.layer, cursor.head);
  byId("cell").textContent = `Layer ${layers[cursor.layer]}, head ${cursor.head}: Δvis ${visual.toPrecision(2)}, ` +
    `Δtxt ${text.toPrecision(2)}, VRI ${vri.toFixed(2)}, VAR ${attention.toFixed(2)}, text gate ${gate.toFixed(2)}, ` +
    `visual gate ${valueAt("visual_gates", cursor.layer, cursor.head).toFixed(2)}` +
    (conflict ? `, conflict ${conflict}.` : ".");
}

function drawOverlay() {
  const [rows, columns] = data.grid, canvas = byId("overlay");
  const values = arrays.sources.subarray(step * rows * columns, (step + 1) * rows * columns);
  const pixels = new ImageData(columns, rows), peak = values.indexOf(Math.max(...values));
  values.forEach((value, at) => { pixels.data[4 * at + 3] = 205 * (1 - Math.sqrt(value)); });
  Object.assign(canvas, { width: columns, height: rows, hidden: !byId("lit").checked });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const third = (at, count) => Math.floor((3 * (at + 0.5)) / count);
  const place = [["top", "middle", "bottom"][third(Math.floor(peak / columns), rows)], ["left", "centre", "right"][third(peak % columns, columns)]];
  byId("where").textContent = values[peak] ? `Most came from the ${place.join(" ")}.` : "No part of the photo spoke for it.";
}

function choose(next) {
  const tokens = byId("answer").children;
  for (const [at, chosen] of [[step, false], [next, true]]) {
    Object.assign(tokens[at], { ariaSelected: chosen, tabIndex: chosen ? 0 : -1 });
  }
  step = next;
  const doubt = tokens[step].classList.contains("doubtful") ? ", in a doubtful word" : "";
  byId("chosen").textContent = `Token ${step + 1}, ${quoted(pieces[step])}: grounding ${data.grounding[step].toFixed(2)}${doubt}`;
  for (const side of ["before", "after"]) {
    byId(side).replaceChildren();
    for (const [piece, chance] of data[side][step]) {
      const row = element("tr", byId(side)), share = `${(100 * chance).toFixed(1)}%`;
      element("td", row, quoted(piece));
      element("td", row, share).style.setProperty("--share", share);
    }
  }
  const replaced = data.replaced[step] === null ? "" : ` It replaced ${quoted(data.replaced[step])}.`;
  byId("gating").textContent = `${data.actions[step]}${replaced} In the maps, layers run across and heads down.`;
  if (data.grid) drawOverlay();
  drawMaps();
}

function addMap(map) {
  const figure = element("figure", byId("maps")), scale = element("span", element("figcaption", figure, map.title));
  const bar = Object.assign(document.createElement("i"), { className: "ramp" });
  bar.style.background = `linear-gradient(90deg, ${map.ramp.map((rgb) => `rgb(${rgb})`)})`;
  map.ends = [new Text(), new Text()];
  scale.append(map.ends[0], bar, map.ends[1]);
  const canvas = (map.canvas = element("canvas", figure));
  const ariaLabel = `${map.title}. The arrow keys read out each head.`;
  Object.assign(canvas, { width: MARGIN + layers.length * CELL, height: heads * CELL + 26, tabIndex: 0, role: "application", ariaLabel });
  const point = (layer, head) => {
    cursor = { layer: Math.min(Math.max(layer, 0), layers.length - 1), head: Math.min(Math.max(head, 0), heads - 1) };
    drawMaps();
  };
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const zoom = canvas.width / canvas.clientWidth;
    point(Math.floor((event.offsetX * zoom - MARGIN) / CELL), Math.floor((event.offsetY * zoom) / CELL));
  };
  canvas.onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    point(cursor.layer + move[0], cursor.head + move[1]);
  };
}

function addAnswer() {
  const answer = byId("answer"), doubtful = new Set(data.doubtful);
  pieces.forEach((piece, at) => {
    const token = Object.assign(element("span", answer), { role: "option", tabIndex: -1, onclick: () => choose(at) });
    if (data.replaced[at] !== null) element("del", token, data.replaced[at].replaceAll("\n", "↵"));
    token.append(piece.replaceAll("\n", "↵\n") || "▫");
    token.classList.toggle("doubtful", doubtful.has(at));
    if (doubtful.has(at)) token.setAttribute("aria-description", "doubtful");
  });
  answer.onkeydown = (event) => {
    const last = pieces.length - 1;
    const next = { ArrowLeft: step - 1, ArrowUp: step - 10, ArrowRight: step + 1, ArrowDown: step + 10, Home: 0, End: last }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    choose(Math.min(Math.max(next, 0), last));
    answer.children[step].focus();
  };
}

async function start() {
  for (const [name, packed] of Object.entries(data.arrays)) arrays[name] = await unpack(packed, ["visual", "text", "gates", "visual_gates"].includes(name));
  byId("about").textContent = data.about;
  byId("prompt").textContent = data.prompt;
  byId("photo").src = data.photo;
  if (!data.calibrated) byId("key").textContent = "No word is marked, as this model has no threshold: see crg calibrate.";
  if (data.grid) {
    const [left, top, right, bottom] = data.box.map((share) => 100 * share);
    Object.assign(byId("overlay").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    byId("lit").onchange = drawOverlay;
  } else {
    byId("lit").closest("p").textContent = "This model's visual tokens cannot be laid back on the photo.";
  }
  MAPS.forEach(addMap);
  addAnswer();
  choose(data.doubtful[0] ?? 0);
}

start();
