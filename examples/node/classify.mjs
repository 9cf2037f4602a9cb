// Classify a digit with an exported WebAssembly module. From this folder:
//
//   strop compile ../digits/digits_int8.tflite --target wasmsimd -o digits.wasm
//   node classify.mjs ../digits/seven.pgm
import { readFileSync } from "node:fs";
import { load } from "./digits.mjs";

const model = await load();
const [input] = model.inputs;
const [output] = model.outputs;

// A plain PGM file is "P2", the width, the height, the level of white, and then the pixels.
const [white, ...levels] = readFileSync(process.argv[2], "ascii").trim().split(/\s+/).slice(3).map(Number);
const [scores] = model.run(Int8Array.from(levels, (level) => Math.round(level / white / input.scale) + input.zeroPoint));

const best = scores.indexOf(Math.max(...scores));
console.log(`${best} (${(output.scale * (scores[best] - output.zeroPoint)).toFixed(2)})`);
