// The timing half of wasm.py. Writes each contestant's outputs to the folder, and prints their milliseconds as JSON.
import fs from "node:fs";
import { createRequire } from "node:module";
import { setTimeout as rest } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const [WARMING_MILLISECONDS, TURN_MILLISECONDS] = [3000, 250];
const [folder, peer, count] = process.argv.slice(2);
const ort = createRequire(`${peer}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const bytes = (file) => new Uint8Array(fs.readFileSync(`${folder}/${file}`));
const { inputs, outputs } = JSON.parse(fs.readFileSync(`${folder}/bundle/manifest.json`));
const arrays = inputs.map(
  ({ dtype }, n) => new { float32: Float32Array, int64: BigInt64Array }[dtype](bytes(`input${n}`).buffer),
);
const feedOf = (wrap) => Object.fromEntries(inputs.map((tensor, n) => [tensor.name, wrap(tensor, arrays[n])]));

const openers = {
  async ours() {
    const model = await (await import(pathToFileURL(`${folder}/bundle/loader.mjs`))).load();
    const feed = feedOf(({ shape }, data) => ({ data, shape }));
    return () => model.run(feed);
  },
  async theirs() {
    const files = fs.readdirSync(folder).filter((file) => file.startsWith("model.onnx."));
    const externalData = files.map((path) => ({ path, data: bytes(path) }));
    const session = await ort.InferenceSession.create(bytes("model.onnx"), {
      executionProviders: ["wasm"],
      externalData,
    });
    const feed = feedOf(({ dtype, shape }, data) => new ort.Tensor(dtype, data, shape));
    return () => session.run(feed);
  },
};

async function turn(run, milliseconds) {
  const times = [];
  for (const deadline = performance.now() + milliseconds; times.length < 3 || performance.now() < deadline;) {
    const start = performance.now();
    await run();
    times.push(performance.now() - start);
  }
  await rest(100);
  return times.sort((a, b) => a - b)[times.length >> 1];
}

const [runs, loads, rounds] = [{}, {}, []];
for (const [who, open] of Object.entries(openers)) {
  const start = performance.now();
  runs[who] = await open();
  const results = await runs[who]();
  loads[who] = performance.now() - start;
  outputs.forEach(({ name }, n) => fs.writeFileSync(`${folder}/${who}${n}`, results[name].data));
  await turn(runs[who], WARMING_MILLISECONDS); // The engine optimises hot functions in the background.
}
while (rounds.length < count) {
  const times = {};
  for (const [who, run] of Object.entries(runs)) times[who] = await turn(run, TURN_MILLISECONDS);
  rounds.push(times);
}
console.log(JSON.stringify([loads, rounds]));
