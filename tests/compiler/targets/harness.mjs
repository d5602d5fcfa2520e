// harness.c for a WebAssembly module, through nothing but its exports.
import assert from "node:assert/strict";
import fs from "node:fs";

const api = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("libnet.wasm"))).exports;
const manifest = JSON.parse(fs.readFileSync("manifest.json"));
const word = (address) => new Uint32Array(api.memory.buffer, address, 1)[0];

function copyIn(array) {
  const address = api.net_heap_allocate(array.byteLength);
  new Uint8Array(api.memory.buffer, address).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
  return address;
}

function made(create, ...args) {
  const result = api.net_heap_allocate(4);
  assert.equal(create(...args, result), 0);
  return word(result);
}

const weights = manifest.embeds_weights ? null : fs.readFileSync("net.weights");
const model = made(api.net_model_open_memory, weights ? copyIn(weights) : 0, weights?.length ?? 0, 0);
const context = made(api.net_context_create, model, 0);
const size = made(api.net_context_prepare, context, copyIn(BigInt64Array.from(process.argv.slice(2), BigInt)));
const inputs = Uint32Array.from(manifest.inputs, (_, i) => copyIn(fs.readFileSync(`in${i}`)));
const lengths = manifest.outputs.map(({ dtype, shape }, i) => {
  const sizes = new BigInt64Array(api.memory.buffer, api.net_context_output_shape(context, i), shape.length);
  return sizes.reduce((bytes, extent) => bytes * Number(extent), Math.ceil((dtype.match(/\d+/)?.[0] ?? 8) / 8));
});
const outputs = Uint32Array.from(lengths, (length) => api.net_heap_allocate(length));
assert.equal(api.net_context_run(context, copyIn(inputs), copyIn(outputs), api.net_heap_allocate(size), size), 0);
outputs.forEach((address, i) => fs.writeFileSync(`out${i}`, new Uint8Array(api.memory.buffer, address, lengths[i])));
console.log("simd128");
