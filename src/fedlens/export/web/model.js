// The exported model, run by onnxruntime-web (MIT licence, by Microsoft) on this device.
import * as ort from "./ort.js";

export async function loadModel() {
  const about = await (await fetch("export.json")).json();
  ort.env.wasm.numThreads = 1; // More would need headers that a static host does not send.
  ort.env.wasm.wasmPaths = { wasm: new URL("ort.wasm", location.href).href };
  const session = await ort.InferenceSession.create("model.onnx");
  return { about, classify: (square) => classify(session, about, square) };
}

async function classify(session, about, square) {
  const area = about.size ** 2;
  const planes = Float32Array.from({ length: 3 * area }, (_, n) => square[(n % area) * 4 + Math.floor(n / area)]);
  const outputs = await session.run({ image: new ort.Tensor(planes, [1, 3, about.size, about.size]) });
  const probabilities = [...outputs.probabilities.data];
  if (!probabilities.every(Number.isFinite)) throw new Error("The model gave no number.");
  const decided = decide(probabilities, about);
  const side = outputs.heat_map?.dims[3];
  const values = side && outputs.heat_map.data.slice(decided * side ** 2, (decided + 1) * side ** 2);
  return { probabilities, decided, heat: side && { side, values } };
}

function decide(probabilities, { positive, threshold }) {
  if (threshold !== null && probabilities[positive] >= threshold) return positive;
  const others = probabilities.map((p, n) => (threshold !== null && n === positive ? -1 : p));
  return others.indexOf(Math.max(...others));
}
