// The page. All text from the export goes in through textContent.
import { loadModel } from "./model.js";
import { squareOf } from "./square.js";

const byId = (id) => document.getElementById(id);
const inputs = [byId("camera"), byId("picker")];

function say(text, isProblem = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("problem", isProblem);
}

function percent(probability) {
  if (probability < 0.005) return "< 1%";
  return probability >= 0.995 ? "> 99%" : `${Math.round(100 * probability)}%`;
}

function introduce(about) {
  document.title = byId("title").textContent = about.title;
  byId("cautions").textContent = about.cautions.join(" ");
  byId("cautions").hidden = !about.cautions.length;
  byId("kind").textContent = about.calibrated ? "Calibrated probability" : "Score, not calibrated";
  if (about.threshold !== null) {
    const from = Number((100 * about.threshold).toPrecision(2));
    byId("rule").textContent = `The result is “${about.labels[about.positive]}” from ${from}% on.`;
    byId("rule").hidden = false;
  }
  byId("heat").hidden = byId("heat-controls").hidden = !about.heat_map;
  const who = about.heat_map === "part" ? "one half of the model" : "the model";
  byId("heat-note").textContent = `Yellow is where ${who} finds most for this result. That need not be a lesion.`;
}

function paint(id, side, rgba) {
  const canvas = byId(id);
  canvas.width = canvas.height = side;
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(rgba), side), 0, 0);
}

function paintHeat({ side, values }) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const shares = [...values].map((value) => (value - least) / (most - least || 1));
  // From a dark veil to yellow, which shows on red tissue and to colour-blind eyes.
  paint("heat", side, shares.flatMap((s) => [255 * s, 235 * s, 70 * (1 - s), 125]));
}

function show(about, square, { probabilities, decided, heat }) {
  byId("label").textContent = about.labels[decided];
  const rows = probabilities.map((probability, n) => {
    const row = document.createElement("tr");
    row.append(Object.assign(document.createElement("th"), { textContent: about.labels[n] }));
    row.insertCell().append(Object.assign(document.createElement("progress"), { value: probability }));
    row.insertCell().textContent = percent(probability);
    return row;
  });
  byId("probabilities").replaceChildren(...rows);
  paint("photo", about.size, square);
  if (heat) paintHeat(heat);
  byId("result").hidden = false;
}

async function examine({ about, classify }, file) {
  byId("result").hidden = true;
  say("Looking at the photo…");
  const square = await squareOf(file, about.size, about.fit).catch(() => null);
  if (!square) return say("That file is not a photo that this browser can open. Pick a JPEG or PNG.", true);
  try {
    show(about, square, await classify(square));
    say("");
  } catch {
    say("The model could not run. Close other apps, and try again.", true);
  }
}

async function keepForOffline() {
  try {
    const registration = await navigator.serviceWorker.register("worker.js");
    const worker = registration.active ?? registration.installing ?? registration.waiting;
    while (worker.state !== "activated") {
      if (worker.state === "redundant") throw new Error("The files could not be stored.");
      await new Promise((next) => worker.addEventListener("statechange", next, { once: true }));
    }
    byId("offline").textContent = "Ready to work offline. Add it to your home screen from the browser's menu.";
  } catch {
    byId("offline").textContent = "Not kept for offline use. That takes HTTPS, and free space.";
  }
}

try {
  const model = await loadModel();
  introduce(model.about);
  byId("show-heat").onchange = (event) => (byId("heat").hidden = !event.target.checked);
  for (const input of inputs) {
    input.disabled = false;
    input.onchange = async () => {
      const [file] = input.files;
      if (!file) return;
      inputs.forEach((one) => (one.disabled = true));
      await examine(model, file);
      input.value = ""; // So that the same photo can be picked again.
      inputs.forEach((one) => (one.disabled = false));
    };
  }
  say("");
  keepForOffline();
} catch {
  say("The model could not be loaded. Connect to the network, and open this page again.", true);
}
