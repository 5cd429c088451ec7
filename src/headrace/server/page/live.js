import { $, call, element } from "./shared.js";

const INTERVAL_MS = 1000;
let previous = null; // the last status, to turn its counters into rates

const whole = (number) => Math.round(number).toLocaleString("en");
const size = (bytes) => (bytes < 2 ** 30 ? `${whole(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const facts = (rows) => rows.flatMap(([name, value]) => [element("dt", {}, [name]), element("dd", {}, [value])]);
const placeColour = (place) => `--place${place && 1 + ((place - 1) % 2)}`;
const laneName = (lane, index) => `Lane ${index + 1} (${lane.device})`;

function patch(colour, width = "") {
  const node = element("i");
  Object.assign(node.style, { background: `var(${colour})`, width });
  return node;
}

function laneView(lane, index, seconds) {
  const before = previous?.lanes[index] ?? lane;
  const uses = [
    ["dense", lane.dense_bytes, "--dense"],
    ["context", lane.context_bytes, "--context"],
    ["experts", lane.cache_bytes, placeColour(index + 1)],
  ];
  const budget = Math.max(lane.budget_bytes, lane.dense_bytes + lane.context_bytes + lane.cache_bytes, 1);
  const lookups = lane.lookups - before.lookups;
  const hitRate = lookups ? (lane.hits - before.hits) / lookups : lane.hits / lane.lookups;
  return element("section", {}, [
    element("h2", {}, [`${laneName(lane, index)}, ${size(budget)}`]),
    element("div", { className: "bar" }, uses.map(([, bytes, colour]) => patch(colour, `${(100 * bytes) / budget}%`))),
    element("p", { className: "legend" }, uses.map(([name, bytes, colour]) => element("span", {}, [patch(colour), `${name} ${size(bytes)}`]))),
    element("dl", {}, facts([
      ["Link", `${((lane.link_bytes - before.link_bytes) / seconds / 1e9).toFixed(1)} GB/s`],
      ["Expert cache hits", lane.lookups ? `${whole(100 * hitRate)}%` : "–"],
    ])),
  ]);
}

// A pixel for each expert, and a row for each layer. A row comes as two hex digits an expert.
function drawPlacement({ placement, lanes }) {
  const width = Math.max(0, ...placement.map((row) => row.length / 2));
  $("experts").hidden = !width;
  const pen = Object.assign($("placement"), { width, height: placement.length }).getContext("2d");
  const names = ["Host RAM only", ...lanes.map(laneName)];
  const style = getComputedStyle(document.documentElement);
  const legend = names.map((name, place) => {
    const digits = place.toString(16).padStart(2, "0");
    let count = 0;
    pen.fillStyle = style.getPropertyValue(placeColour(place));
    placement.forEach((row, y) => {
      for (let x = 0; x < row.length / 2; x++) {
        if (!row.startsWith(digits, 2 * x)) continue;
        pen.fillRect(x, y, 1, 1);
        count++;
      }
    });
    return element("span", {}, [patch(placeColour(place)), `${name}: ${whole(count)}`]);
  });
  $("legend").replaceChildren(...legend);
}

function show(status) {
  const seconds = previous ? (status.at - previous.at) / 1000 : 1;
  $("model").textContent = status.model;
  $("prompt-speed").textContent = status.speeds.prompt ? whole(status.speeds.prompt) : "–";
  $("decode-speed").textContent = status.speeds.decode?.toFixed(1) ?? "–";
  $("host").replaceChildren(...facts([
    ["Requests", `${status.running} running, ${status.waiting} waiting`],
    ["Context", `${whole(status.context)} tokens`],
    ["Model in host RAM", size(status.host_bytes)],
    ["Prefix cache", size(status.prefix_cache_bytes)],
  ]));
  $("lanes").replaceChildren(...status.lanes.map((lane, index) => laneView(lane, index, seconds)));
  drawPlacement(status);
  previous = status;
}

async function poll() {
  let trouble = "";
  try {
    if (!document.hidden) {
      const status = await (await call("page/status")).json();
      show({ ...status, at: performance.now() });
      if (status.fault) trouble = `The engine has failed: ${status.fault}`;
    }
  } catch (error) {
    trouble = error instanceof TypeError ? "The server does not answer" : error.message;
  }
  Object.assign($("state"), { textContent: trouble, className: "error" });
  setTimeout(poll, INTERVAL_MS);
}

poll();
