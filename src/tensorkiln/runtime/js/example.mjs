// Runs the model once, on zeros: `node example.mjs`, or in a page <script type="module" src="example.mjs"></script>.
import { load, zeros } from "./loader.mjs";

const model = await load();
const outputs = model.run(zeros(model));
for (const [name, { data, shape }] of Object.entries(outputs)) {
  console.log(`${name} [${shape.join(", ")}]: ${data.slice(0, 6).join(" ")}`);
}
