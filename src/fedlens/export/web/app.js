// The page. All text from the export goes in through textContent.
import { loadModel } from "./model.js";
import { readPhoto } from "./square.js";
import { isNew, keepForOffline, takeWaitingVersion } from "./updates.js";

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

function filled(text, values) {
  return text.replace(/{(\w+)}/g, (whole, name) => values[name] ?? whole);
}

function introduce(about) {
  const { texts } = about;
  document.documentElement.lang = about.language;
  document.title = byId("title").textContent = about.title;
  for (const part of document.querySelectorAll("[data-text]")) part.textContent = texts[part.dataset.text];
  byId("photo").ariaLabel = texts.photo;
  byId("cautions").textContent = about.cautions.join(" ");
  byId("cautions").hidden = !about.cautions.length;
  byId("kind").textContent = about.calibrated ? texts.calibrated : texts.not_calibrated;
  byId("version").textContent = filled(texts.version, about);
  if (about.threshold !== null) {
    const percent = Number((100 * about.threshold).toPrecision(2));
    const rule = filled(texts.rule, { label: about.labels[about.positive], percent });
    byId("rule").textContent = `${rule} ${filled(texts.or_unsure, texts)}`;
    byId("rule").hidden = false;
  }
}

function tell(text, useUpdate) {
  byId("news").textContent = text;
  byId("update").hidden = false;
  byId("use-update").hidden = !useUpdate;
  byId("use-update").onclick = useUpdate;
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

function paintOutline(inside, side) {
  const rgba = new Uint8Array(4 * side ** 2);
  const reach = Math.ceil(side / 160);
  inside.forEach((label, at) => {
    const isEdge = label && [-reach, reach, -reach * side, reach * side].some((step) => inside[at + step] !== label);
    if (isEdge) rgba.set([0, 200, 255, 255], 4 * at);
  });
  paint("outline", side, rgba);
}

/** What a model of masks has found, and what to do next. */
function inWords({ labels, advice, texts }, lesion) {
  const drawn = [...labels.keys()].filter((n) => lesion.includes(n + 1));
  if (!drawn.length) return [texts.no_finding, `${texts.not_healthy} ${texts.after_no_finding}`];
  return [drawn.map((n) => labels[n]).join(", "), [...new Set(drawn.map((n) => advice[n]))].join(" ")];
}

/** Without an answer it shows no probability, and without a finding no map, which would read as one. */
function show(about, square, { probabilities, decided, reason, heat, lesion }) {
  const { texts } = about;
  const isFinding = !reason && (about.target === "mask" ? lesion.some(Boolean) : about.is_finding[decided]);
  let [title, next] = about.target === "mask" ? inWords(about, lesion) : [about.labels[decided], about.advice[decided]];
  if (reason === "unsure") [title, next] = [texts.unsure, texts.after_unsure];
  else if (reason) [title, next] = [texts.cannot_judge, `${texts[reason]} ${texts.if_again}`];
  byId("label").textContent = title;
  byId("next").textContent = next;
  const rows = probabilities.map((probability, n) => {
    const row = document.createElement("tr");
    row.append(Object.assign(document.createElement("th"), { textContent: about.labels[n] }));
    row.insertCell().append(Object.assign(document.createElement("progress"), { value: probability }));
    row.insertCell().textContent = percent(probability);
    return row;
  });
  byId("probabilities").replaceChildren(...rows);
  byId("scores").hidden = Boolean(reason) || !rows.length;
  byId("longest-bar").hidden = probabilities[decided] === Math.max(...probabilities);
  paint("photo", about.size, square);
  byId("heat-controls").hidden = !isFinding || !heat;
  byId("heat").hidden = byId("heat-controls").hidden || !byId("show-heat").checked;
  byId("outline").hidden = byId("outline-note").hidden = !isFinding || !lesion?.some(Boolean);
  if (heat) paintHeat(heat);
  if (lesion) paintOutline(lesion, about.size);
  const status = ["unsure", "unfamiliar"].includes(reason) ? reason : reason ? "poor_quality" : "ok";
  Object.assign(byId("result").dataset, { status, reason });
  const mayRefer = about.target !== "ordinal" && [decided, null].includes(about.positive);
  byId("result").classList.toggle("referral", isFinding && mayRefer);
  byId("result").hidden = false;
}

async function examine({ about, classify }, file) {
  byId("result").hidden = true;
  say(about.texts.working);
  const photo = await readPhoto(file, about.size, about.fit).catch(() => null);
  if (!photo) return say(about.texts.unreadable, true);
  try {
    show(about, photo.square, await classify(photo));
    say("");
  } catch {
    say(about.texts.failed, true);
  }
}

async function followVersions({ id, texts }) {
  if (isNew(id)) tell(texts.updated);
  const onUpdate = (use) => tell(use ? texts.update_ready : texts.update_incomplete, use);
  const isKept = await keepForOffline(onUpdate).catch(() => false);
  byId("offline").textContent = isKept ? texts.offline : texts.not_offline;
}

try {
  await takeWaitingVersion();
  const model = await loadModel((bytes) => say(`Loading the model… ${Math.round(bytes / 1e6)} MB`));
  introduce(model.about);
  byId("show-heat").checked = !model.about.outline;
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
  followVersions(model.about);
} catch {
  // The study's own texts are in what did not load.
  say("The model could not be loaded, or is being replaced. Connect, and open this page again.", true);
}
