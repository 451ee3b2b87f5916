// Fits a photo to the model's square as fedlens does in Python. A canvas would resize it in each
// browser's own way, and the probabilities would move.
const ROWS_AT_ONCE = 256; // Phones limit the size of a canvas.

/** RGBA, `size` by `size`. It rejects if the browser cannot decode the file. */
export async function squareOf(file, size, fit) {
  const options = { imageOrientation: "from-image", colorSpaceConversion: "none" };
  const photo = await createImageBitmap(file, options);
  try {
    const [across, down] = [photo.width, photo.height].map((side) => taps(side, photo, size, fit));
    return blend(narrowed(photo, across), size, down);
  } finally {
    photo.close();
  }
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
    return { first, weights: weights.map((weight) => weight / total) };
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
    pen.fillRect(0, 0, photo.width, rows);
    pen.drawImage(photo, 0, -top);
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

function blend(narrow, size, down) {
  const square = new Uint8Array(size * size * 4);
  down.forEach(({ first, weights }, row) => {
    for (let x = 0; x < size; x++) {
      mix(narrow, (first * size + x) * 4, size * 4, weights, square, (row * size + x) * 4);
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
