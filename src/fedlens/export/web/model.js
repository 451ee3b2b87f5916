// The exported model, run by onnxruntime-web (MIT licence, by Microsoft) on this device.
import * as ort from "./ort.js";

export async function loadModel(onProgress) {
  const about = await (await fetch("export.json", { cache: "no-cache" })).json();
  if (!about.model) throw new Error("The description names no model.");
  const weights = await download("model.onnx", about.model, onProgress);
  ort.env.wasm.numThreads = 1; // More would need headers that a static host does not send.
  ort.env.wasm.wasmPaths = { wasm: new URL("ort.wasm", location.href).href };
  const session = await ort.InferenceSession.create(new Uint8Array(weights));
  return { about, classify: (photo) => classify(session, about, photo) };
}

/** A fetch that checks a digest tells no progress, so the digest is checked afterwards. */
async function download(file, integrity, onProgress) {
  const reader = (await fetch(file, { cache: "no-cache" })).body.getReader();
  const parts = [];
  for (let bytes = 0, part; (part = (await reader.read()).value); ) {
    parts.push(part);
    onProgress((bytes += part.length));
  }
  const address = URL.createObjectURL(new Blob(parts));
  try {
    return await (await fetch(address, { integrity })).arrayBuffer();
  } finally {
    URL.revokeObjectURL(address);
  }
}

async function classify(session, about, { square, shorterSide }) {
  const area = about.size ** 2;
  const planes = new Float32Array(3 * area);
  for (let n = 0; n < 3 * area; n++) planes[n] = square[(n % area) * 4 + Math.floor(n / area)];
  const outputs = await session.run({ image: new ort.Tensor(planes, [1, 3, about.size, about.size]) });
  const [probabilities, doubts, plausible] = ["probabilities", "doubts", "plausible"].map((name) => [
    ...(outputs[name]?.data ?? []),
  ]);
  if (![...probabilities, ...doubts, ...plausible].every(Number.isFinite)) throw new Error("No number.");
  const decided = outputs.decision?.data.indexOf(1);
  const side = outputs.heat_map?.dims[3];
  const values = side && outputs.heat_map.data.slice(decided * side ** 2, (decided + 1) * side ** 2);
  const reason = reasonOf(shorterSide < about.least_side, decided, doubts, plausible, about);
  const lesion = outputs.lesion && regions(outputs.lesion.data, about.size, about.outline);
  if (outputs.label_maps) numberByLabel(lesion, outputs.label_maps.data);
  return { probabilities, decided, reason, lesion, heat: side && { side, values } };
}

/** Give each pixel inside the outline the number of its likeliest label, from 1. */
function numberByLabel(inside, maps) {
  if (!maps.every(Number.isFinite)) throw new Error("No number.");
  for (let at = inside.length; at < maps.length; at++) {
    const pixel = at % inside.length;
    const best = (inside[pixel] - 1) * inside.length + pixel;
    if (inside[pixel] && maps[at] > maps[best]) inside[pixel] = 1 + Math.floor(at / inside.length);
  }
}

/** Why there is no answer, as in Python's `limits.reasons_from`. */
function reasonOf(isSmall, decided, doubts, plausible, about) {
  if (isSmall) return "too_small";
  const doubt = about.doubts[doubts.findIndex((margin) => margin > 0)];
  return doubt ?? (plausible.some((margin, n) => margin > 0 !== (n === decided)) ? "unsure" : "");
}

/** 1 inside each region above the level that comes near the map's peak. */
function regions(map, size, { level, peak }) {
  const strong = peak * map.reduce((a, b) => Math.max(a, b));
  const inside = new Uint8Array(map.length);
  const waiting = [...map.keys()].filter((at) => map[at] >= strong);
  while (waiting.length) {
    const at = waiting.pop();
    if (inside[at] || !(map[at] > level)) continue;
    inside[at] = 1;
    waiting.push(at - size, at + size, at % size ? at - 1 : -1, (at + 1) % size ? at + 1 : -1);
  }
  return inside;
}
