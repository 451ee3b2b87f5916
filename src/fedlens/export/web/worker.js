// Keeps the app for use without a network. The export puts APP, its version and files, above this.
const FAMILY = `fedlens ${self.registration.scope} `;
const CACHE = FAMILY + APP.version;

self.addEventListener("install", (event) => {
  const requests = ["./", ...APP.files].map((file) => new Request(file, { cache: "no-cache" }));
  const stored = caches.open(CACHE).then((cache) => cache.addAll(requests));
  event.waitUntil(stored.then(() => self.skipWaiting()));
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
