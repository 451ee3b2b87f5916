// Fits a photo to the model's square as fedlens does in Python. A canvas would resize it in each
// browser's own way, and the probabilities would move.
const ROWS_AT_ONCE = 256; // Phones limit the size of a canvas.
const WEIGHT_STEPS = 2 ** 22; // Pillow's weights are fixed-point numbers.
// For EXIF's orientations 1 to 8: the first four numbers of the canvas transform that undoes it.
const TURNS = [[1,0,0,1], [-1,0,0,1], [-1,0,0,-1], [1,0,0,-1], [0,1,1,0], [0,1,-1,0], [0,-1,-1,0], [0,-1,1,0]];

/** `square` is RGBA, `size` by `size`. It rejects a file that it cannot show as Python does. */
export async function readPhoto(file, size, fit) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  // A browser keeps the high byte of 16 bits, and Python scales by the bits in use.
  if (text(bytes, 1, 3) === "PNG" && bytes[24] === 16) throw new Error("A 16-bit PNG.");
  const turn = TURNS[takeWebpOrientation(bytes) - 1] ?? TURNS[0];
  const options = { imageOrientation: "from-image", colorSpaceConversion: "none" };
  const bitmap = await createImageBitmap(new Blob([bytes], { type: file.type }), options);
  try {
    const [width, height] = turn[0] ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
    return { square: fitted({ bitmap, turn, width, height }, size, fit), shorterSide: Math.min(width, height) };
  } finally {
    bitmap.close();
  }
}

/** Each pass rounds, so their order matters. Pillow starts with the height if that shrinks far more. */
function fitted(photo, size, fit) {
  const { bitmap, turn: [a, b, c, d], width, height } = photo;
  const [across, down] = [width, height].map((side) => taps(side, photo, size, fit));
  const lost = (side, own) => side - own.filter(({ weights }) => weights.length).length;
  if (lost(height, down) <= Math.max(0, 2 * lost(width, across))) {
    return blend(narrowed(photo, across), size, down, [size, 1]);
  }
  const transposed = { bitmap, turn: [b, a, d, c], width: height, height: width };
  return blend(narrowed(transposed, down), size, across, [1, size]);
}

function text(bytes, from, length) {
  return String.fromCharCode(...bytes.subarray(from, from + length));
}

/** Some browsers heed it and some do not, so it is set to upright, and applied here. */
function takeWebpOrientation(bytes) {
  if (text(bytes, 8, 4) !== "WEBP") return 1;
  const view = new DataView(bytes.buffer);
  let at = 12;
  while (at + 8 < bytes.length && text(bytes, at, 4) !== "EXIF") {
    at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2);
  }
  if (at + 8 >= bytes.length) return 1;
  const tiff = at + (text(bytes, at + 8, 4) === "Exif" ? 14 : 8);
  const little = text(bytes, tiff, 2) === "II";
  const table = tiff + view.getUint32(tiff + 4, little);
  for (let n = 0, entry = table + 2; n < view.getUint16(table, little); n++, entry += 12) {
    if (view.getUint16(entry, little) !== 0x0112) continue;
    const orientation = view.getUint16(entry + 8, little);
    view.setUint16(entry + 8, 1, little);
    return orientation;
  }
  return 1;
}

/** For each pixel along one side of the square: its first source pixel, and their weights. */
function taps(side, photo, size, fit) {
  const span = fit === "crop" ? Math.min(photo.width, photo.height) : side;
  let length = fit === "center" ? side : size;
  if (fit === "pad") {
    length = Math.max(1, roundToEven(side * (size / Math.max(photo.width, photo.height))));
  }
  const [margin, step] = [Math.floor((size - length) / 2), span / length];
  const reach = Math.max(step, 1);
  return Array.from({ length: size }, (_, place) => {
    if (place < margin || place >= margin + length) return { first: 0, weights: [] };
    const centre = (side - span) / 2 + (place - margin + 0.5) * step;
    const first = Math.max(Math.trunc(centre - reach + 0.5), 0);
    const count = Math.min(Math.trunc(centre + reach + 0.5), side) - first;
    const weights = Float64Array.from({ length: count }, (_, n) =>
      Math.max(1 - Math.abs(first + n + 0.5 - centre) / reach, 0),
    );
    const total = weights.reduce((a, b) => a + b);
    return { first, weights: weights.map((weight) => Math.round((weight / total) * WEIGHT_STEPS) / WEIGHT_STEPS) };
  });
}

function roundToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** The photo at its own height and the square's width, with black behind what is transparent. */
function narrowed(photo, across) {
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [photo.width, ROWS_AT_ONCE];
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  const result = new Uint8Array(across.length * photo.height * 4);
  for (let top = 0, at = 0; top < photo.height; top += ROWS_AT_ONCE) {
    const rows = Math.min(ROWS_AT_ONCE, photo.height - top);
    const [a, b, c, d] = photo.turn;
    pen.resetTransform();
    pen.fillRect(0, 0, photo.width, rows);
    pen.setTransform(a, b, c, d, a + c < 0 ? photo.width : 0, (b + d < 0 ? photo.height : 0) - top);
    pen.drawImage(photo.bitmap, 0, 0);
    const source = pen.getImageData(0, 0, photo.width, rows).data;
    for (let row = 0; row < rows; row++) {
      for (const { first, weights } of across) {
        mix(source, (row * photo.width + first) * 4, 4, weights, result, at);
        at += 4;
      }
    }
  }
  return result;
}

function blend(narrow, size, down, [rowStride, columnStride]) {
  const square = new Uint8Array(size * size * 4);
  down.forEach(({ first, weights }, row) => {
    for (let x = 0; x < size; x++) {
      mix(narrow, (first * size + x) * 4, size * 4, weights, square, (row * rowStride + x * columnStride) * 4);
    }
  });
  return square;
}

function mix(source, from, stride, weights, target, at) {
  let red = 0.5, green = 0.5, blue = 0.5; // Storing rounds down.
  for (let n = 0; n < weights.length; n++, from += stride) {
    red += source[from] * weights[n];
    green += source[from + 1] * weights[n];
    blue += source[from + 2] * weights[n];
  }
  target[at] = red;
  target[at + 1] = green;
  target[at + 2] = blue;
  target[at + 3] = 255;
}
