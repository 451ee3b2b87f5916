// Offline use, and going over to a new version once all of it is on this device.

/** Before anything loads: if a whole new version waits, the page starts again with it. */
export async function takeWaitingVersion() {
  const registration = await navigator.serviceWorker?.getRegistration().catch(() => null);
  if (registration?.waiting && navigator.serviceWorker.controller) await switchTo(registration.waiting);
}

async function switchTo(worker) {
  worker.postMessage("take over");
  if (await reaches(worker, ["activated"])) {
    location.reload();
    await new Promise(() => {});
  }
}

/** False if it fails first. */
async function reaches(worker, states) {
  while (!states.includes(worker.state)) {
    if (worker.state === "redundant") return false;
    await new Promise((next) => worker.addEventListener("statechange", next, { once: true }));
  }
  return true;
}

/** Whether this device had another model the last time. */
export function isNew(id) {
  try {
    const key = `fedlens ${new URL(".", location.href)}`;
    const last = localStorage.getItem(key);
    localStorage.setItem(key, id);
    return last !== null && last !== id;
  } catch {
    return false; // The browser forbids storage.
  }
}

/** Whether every file is on this device, after fetching any that the browser has dropped. */
function hasAllFiles(worker) {
  navigator.storage?.persist?.();
  const { port1, port2 } = new MessageChannel();
  worker.postMessage("check", [port2]);
  return new Promise((answer) => (port1.onmessage = ({ data }) => answer(data)));
}

/** `onUpdate` gets a function that goes over to a new version, or null if that is incomplete. */
export async function keepForOffline(onUpdate) {
  const registration = await navigator.serviceWorker.register("worker.js");
  if (!registration.active) {
    const first = registration.installing ?? registration.waiting;
    return (await reaches(first, ["activated"])) && hasAllFiles(first);
  }
  const follow = async (worker) => {
    const isWhole = await reaches(worker, ["installed", "activating", "activated"]);
    onUpdate(isWhole ? () => switchTo(worker) : null);
  };
  registration.onupdatefound = () => follow(registration.installing);
  const begun = registration.installing ?? registration.waiting;
  if (begun) follow(begun);
  else registration.update().catch(() => {}); // There may be no network.
  return hasAllFiles(registration.active);
}
