// Keeps the app for use without a network. The export puts APP, its version and files, above this.
const FAMILY = `fedlens ${self.registration.scope} `;
const CACHE = FAMILY + APP.version;
const FILES = { ...APP.files, "./": APP.files["index.html"] };

/** One file that is missing or has another digest fails the whole, and any old version stays. */
async function keepAll() {
  const cache = await caches.open(CACHE);
  const kept = await Promise.all(Object.keys(FILES).map((file) => cache.match(file)));
  const missing = Object.entries(FILES).filter((_, n) => !kept[n]);
  const add = (mode) => cache.addAll(missing.map(([file, integrity]) => new Request(file, { cache: mode, integrity })));
  // The page has just loaded most of them. A server can wrongly call an old file current, though.
  await add("no-cache").catch(() => add("reload"));
}

self.addEventListener("install", (event) => event.waitUntil(keepAll()));

self.addEventListener("message", (event) => {
  // The page asks, so that the version never changes while it loads.
  if (event.data === "take over") return self.skipWaiting();
  const answer = (isWhole) => () => event.ports[0].postMessage(isWhole);
  event.waitUntil(keepAll().then(answer(true), answer(false)));
});

self.addEventListener("activate", (event) => {
  const isOlder = (name) => name.startsWith(FAMILY) && name !== CACHE;
  const forget = (names) => Promise.all(names.filter(isOlder).map((name) => caches.delete(name)));
  event.waitUntil(caches.keys().then(forget).then(() => self.clients.claim()));
});

self.addEventListener("fetch", (event) => {
  const kept = caches.match(event.request, { cacheName: CACHE, ignoreSearch: true });
  event.respondWith(kept.then((response) => response ?? fetch(event.request)));
});
