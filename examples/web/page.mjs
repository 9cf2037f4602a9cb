// Classify a digit in a browser. From this folder:
//
//   strop compile ../digits/digits_int8.tflite --target wasmrelaxed -o digits.wasm
//   cp ../digits/seven.png .
//   npx esbuild page.mjs --bundle --outfile=bundle.js
//   python -m http.server --bind 127.0.0.1
import { load } from "./digits.mjs";

async function classify(image) {
  const [model] = await Promise.all([load(), image.decode()]);
  const [{ shape, length, scale, zeroPoint }] = model.inputs;
  const [, height, width] = shape;
  const canvas = new OffscreenCanvas(width, height).getContext("2d");
  canvas.drawImage(image, 0, 0, width, height);
  const rgba = canvas.getImageData(0, 0, width, height).data;
  const [scores] = model.run(Int8Array.from({ length }, (_, i) => Math.round(rgba[4 * i] / 255 / scale) + zeroPoint));
  return scores.indexOf(Math.max(...scores));
}

classify(document.querySelector("img")).then((digit) => (document.querySelector("output").value = `It is a ${digit}`));
