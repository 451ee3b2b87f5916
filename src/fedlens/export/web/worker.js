// Keeps the app for use without a network. The export puts APP, its version and files, above this.
const FAMILY = `fedlens ${self.registration.scope} `;
const CACHE = FAMILY + APP.version;

// One file that is missing or has another digest fails the whole, and the old version stays.
self.addEventListener("install", (event) => {
  const files = Object.entries({ ...APP.files, "./": APP.files["index.html"] });
  const requests = files.map(([file, integrity]) => new Request(file, { cache: "reload", integrity }));
  event.waitUntil(caches.open(CACHE).then((cache) => cache.addAll(requests)));
});

// The page asks, so that the version never changes while it loads.
self.addEventListener("message", () => self.skipWaiting());

self.addEventListener("activate", (event) => {
  const isOlder = (name) => name.startsWith(FAMILY) && name !== CACHE;
  const forget = (names) => Promise.all(names.filter(isOlder).map((name) => caches.delete(name)));
  event.waitUntil(caches.keys().then(forget).then(() => self.clients.claim()));
});

self.addEventListener("fetch", (event) => {
  const kept = caches.match(event.request, { cacheName: CACHE, ignoreSearch: true });
  event.respondWith(kept.then((response) => response ?? fetch(event.request)));
});
