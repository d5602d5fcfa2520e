// Runs a WebAssembly bundle, in Node and in browsers. Written by tensorkiln. This code is yours, with no conditions.
//
//   const model = await load();
//   const { y } = model.run({ x: { data: new Float32Array(6), shape: [2, 3] } });

const MANIFEST_VERSION = 1;
const PAGE = 1 << 16;
const ALIGNMENT = 64;
const NEEDS_CAPACITY = 9;
const LARGEST_BUFFER = 2 ** 31 - 1;

// Types that JavaScript lacks travel as their bits. All that are not listed take a byte.
const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

// By their numbers in the C API.
// prettier-ignore
const DTYPES = {
  1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
  11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
  19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu",
  25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn",
};

const arrayOf = (tensor) => ARRAYS[tensor.dtype] ?? Uint8Array;
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const bytesOf = (tensor, shape) => product(shape) * arrayOf(tensor).BYTES_PER_ELEMENT;
const describe = ({ name, dtype, shape }) => `${JSON.stringify(name)}: ${dtype}[${shape.join(", ")}]`;

export class TensorkilnError extends Error {
  name = "TensorkilnError";
}

/**
 * Opens a bundle.
 * @param source The URL of its folder, by default the one that holds this file. Or a function from a file's name to
 *   its bytes, which may be asynchronous.
 */
export async function load(source = new URL(".", import.meta.url)) {
  const read = typeof source === "function" ? source : readerOf(source);
  const bytes = (file) =>
    attempt(`cannot read ${file}`, async () => {
      const data = await read(file);
      if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
      if (data instanceof ArrayBuffer) return new Uint8Array(data);
      throw new Error("expected an ArrayBuffer or a typed array");
    });
  const text = new TextDecoder().decode(await bytes("manifest.json"));
  const manifest = await attempt("manifest.json is damaged", () => JSON.parse(text));
  if (manifest?.platform !== "wasm32" || manifest.emit !== "shared" || manifest.version > MANIFEST_VERSION) {
    throw new TensorkilnError("this is not a WebAssembly bundle that this loader can read");
  }
  const { library, weights } = manifest.files;
  const [code, data] = await Promise.all([bytes(library), weights ? bytes(weights) : null]);
  const { instance } = await attempt(`cannot load ${library}`, () => WebAssembly.instantiate(code));
  const module = new Library(instance.exports, manifest.name);
  checkManifest(manifest, module);
  return new Model(manifest, module, data);
}

/** Arrays are laid out as the manifest says and filled as the module does, so the two must agree. */
function checkManifest(manifest, library) {
  // The structs of the C API, as 32-bit words.
  const words = (address, count) => Array.from(library.view(Uint32Array, address, count));
  const table = (address, count, size) => words(address, count).map((entry) => words(entry, size));
  const [, dimensionCount, inputCount, outputCount, ...rest] = words(library.call("describe"), 11);
  const [dimensionTable, inputTable, outputTable, , , stateCount, stateTable] = rest;
  const dimensions = table(dimensionTable, dimensionCount, 1).map(([name]) => ({ name: library.text(name) }));
  const tensor = ([name, dtype, , rank, shape, symbols]) => {
    const sizes = library.sizes(shape, rank);
    const axes = words(symbols, rank).map((symbol, axis) => (symbol ? library.text(symbol) : sizes[axis]));
    return { name: library.text(name), dtype: DTYPES[dtype], shape: axes };
  };
  const inputs = table(inputTable, inputCount, 6).map(tensor);
  const outputs = table(outputTable, outputCount, 6).map(tensor);
  const caches = [];
  table(stateTable, stateCount, 5).forEach(([input, output, axis, length, room], number) => {
    if ((axis | 0) < 0) return;
    caches.push({ number, input, output, axis, room: dimensions[room].name });
    // Where C has a cache's room, the manifest has the part that is filled.
    inputs[input].shape[axis] = dimensions[length].name;
    outputs[output].shape[axis] = manifest.outputs?.[output]?.shape?.[axis];
  });

  const compare = (key, actual, show) => {
    const [claimed, real] = [manifest[key] ?? [], actual].map((items) => items.map(show).join(", ") || "none");
    if (claimed === real) return;
    throw new TensorkilnError(`manifest.json does not describe the module: its ${key} are ${claimed}, and not ${real}`);
  };
  // A C string ends at its first zero.
  const asInC = (name) => String(name).split("\0")[0];
  const axis = (size) => (typeof size === "string" ? JSON.stringify(asInC(size)) : size);
  const port = ({ name, dtype, shape }) => describe({ name: asInC(name), dtype, shape: shape.map(axis) });
  compare("dimensions", dimensions, ({ name }) => JSON.stringify(asInC(name)));
  compare("inputs", inputs, port);
  compare("outputs", outputs, port);
  compare("caches", caches, ({ number, input, output, axis, room }) => `(${[number, input, output, axis, room]})`);
}

function readerOf(folder) {
  return async (file) => {
    const node = globalThis.process?.versions?.node;
    // A variable, so that bundlers for the browser do not look for these modules.
    const builtIn = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);
    const isPath = node && typeof folder === "string" && !/^(https?|file):/.test(folder);
    const url = isPath ? (await builtIn("url")).pathToFileURL(folder) : new URL(folder, globalThis.location?.href);
    url.pathname = url.pathname.replace(/\/?$/, `/${file}`);
    if (node && url.protocol === "file:") return (await builtIn("fs/promises")).readFile(url);
    const response = await fetch(url);
    if (!response.ok) throw new Error(`${url} answered with status ${response.status}`);
    return response.arrayBuffer();
  };
}

async function attempt(failure, action) {
  try {
    return await action();
  } catch (cause) {
    throw new TensorkilnError(`${failure}: ${cause.message}`, { cause });
  }
}

/** The C API and its memory. That is used as a stack, so a freestanding module, which has no heap, works too. */
class Library {
  constructor(exports, prefix) {
    if (!exports[`${prefix}_describe`]) throw new TensorkilnError("the module belongs to another bundle");
    this.memory = exports.memory;
    this.top = this.memory.buffer.byteLength;
    this.call = (name, ...values) => {
      const result = exports[`${prefix}_${name}`](...values);
      return typeof result === "number" ? result >>> 0 : result; // An address may have its top bit set.
    };
  }

  /** Views of the memory are void afterwards. */
  push(size) {
    const address = this.top;
    const end = address + Math.ceil(size / ALIGNMENT) * ALIGNMENT;
    const missing = end - this.memory.buffer.byteLength;
    try {
      if (missing > 0) this.memory.grow(Math.ceil(missing / PAGE));
    } catch (cause) {
      throw new TensorkilnError(`not enough memory: the model needs ${end} bytes`, { cause });
    }
    this.top = end;
    return address;
  }

  pushCopy(array) {
    const address = this.push(array.byteLength);
    this.view(array.constructor, address, array.length).set(array);
    return address;
  }

  view(Type, address, length) {
    return new Type(this.memory.buffer, address, length);
  }

  sizes(address, count) {
    return Array.from(this.view(BigInt64Array, address, count), Number);
  }

  text(address) {
    const rest = this.view(Uint8Array, address);
    return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
  }

  /** Calls a function whose last argument receives its result, and which returns a status. */
  produce(name, values, explain = (status) => this.text(this.call("status_message", status))) {
    const result = this.push(4);
    const status = this.call(name, ...values, result);
    if (status) throw new TensorkilnError(explain(status));
    return this.view(Uint32Array, result, 1)[0];
  }
}

class Model {
  #manifest;
  #library;
  #context;
  /** Above this address, memory belongs to one run. */
  #floor;
  /** Those that runs have needed, so that later ones seldom have to start again. */
  #capacities = new Map();

  constructor(manifest, library, weights) {
    this.name = manifest.name;
    ({ inputs: this.inputs, outputs: this.outputs, dimensions: this.dimensions } = structuredClone(manifest));
    const block = (size) => [library.push(size), size];
    const stored = weights ? [library.pushCopy(weights), weights.length] : [0, 0];
    const model = library.produce("model_open_in", [...block(library.call("model_size", 0)), ...stored, 0]);
    this.#context = library.produce("context_create_in", [...block(library.call("context_size", model, 0)), model, 0]);
    [this.#manifest, this.#library, this.#floor] = [manifest, library, library.top];
  }

  /**
   * Runs on the calling thread.
   * @param feed Each input by name: `{ data, shape }`, or just a typed array if its length tells its shape.
   * @returns Each output by name, as `{ data, shape }`. The caller owns the arrays.
   */
  run(feed) {
    const inputs = checkFeed(this.#manifest.inputs, feed);
    const given = bindDimensions(this.#manifest.inputs, inputs);
    let sizes = new Map(
      this.#manifest.dimensions.map(({ name, typical }) => [
        name,
        given.get(name) ?? this.#capacities.get(name) ?? typical,
      ]),
    );
    for (;;) {
      this.#library.top = this.#floor;
      this.#fitCaches(inputs, sizes);
      const outputs = this.#attempt(inputs, sizes);
      if (outputs) {
        this.#capacities = sizes;
        return Object.fromEntries(this.#manifest.outputs.map(({ name }, n) => [name, outputs[n]]));
      }
      const needed = this.#library.sizes(this.#library.call("context_needed_dimensions", this.#context), sizes.size);
      sizes = new Map([...sizes.keys()].map((name, n) => [name, needed[n]]));
    }
  }

  /** The outputs, or null if a capacity was too small. */
  #attempt(inputs, sizes) {
    const [library, manifest] = [this.#library, this.#manifest];
    const workspaceSize = this.#prepare(sizes);
    const outputs = manifest.outputs.map((tensor, n) => library.push(bytesOf(tensor, this.#outputShape(n))));
    const addresses = inputs.map(({ data, shape }, n) => {
      const cache = manifest.caches.find(({ input }) => input === n);
      if (!cache) return library.pushCopy(data);
      const room = this.#outputShape(cache.output);
      copyFilled(data, shape, library.view(data.constructor, outputs[cache.output]), room, cache.axis);
      return outputs[cache.output];
    });
    const lists = [addresses, outputs].map((list) => library.pushCopy(Uint32Array.from(list)));
    const status = library.call("context_run", this.#context, ...lists, library.push(workspaceSize), workspaceSize);
    if (status === NEEDS_CAPACITY) return null;
    if (status) throw new TensorkilnError(this.#message());
    return outputs.map((address, n) => this.#output(address, n));
  }

  #output(address, n) {
    const Type = arrayOf(this.#manifest.outputs[n]);
    const shape = this.#outputShape(n);
    const stored = this.#library.view(Type, address, product(shape));
    const cache = this.#manifest.caches.find(({ output }) => output === n);
    if (!cache) return { data: stored.slice(), shape };
    const filled = shape.map((size, axis) => (axis === cache.axis ? this.#cacheLength(cache) : size));
    const data = new Type(product(filled));
    copyFilled(stored, shape, data, filled, cache.axis);
    return { data, shape: filled };
  }

  /** Gives each growing cache as much room as the run will fill. */
  #fitCaches(inputs, sizes) {
    const { caches, inputs: tensors } = this.#manifest;
    if (caches.length === 0) return;
    const position = ({ input, axis }) =>
      bytesOf(
        tensors[input],
        inputs[input].shape.filter((_, n) => n !== axis),
      );
    const most = Math.floor(LARGEST_BUFFER / Math.max(1, ...caches.map(position)));
    for (const { room } of caches) sizes.set(room, most);
    this.#prepare(sizes);
    for (const { room } of caches) sizes.set(room, 1);
    for (const cache of caches) sizes.set(cache.room, Math.max(sizes.get(cache.room), this.#cacheLength(cache)));
  }

  #prepare(sizes) {
    const dimensions = this.#library.pushCopy(BigInt64Array.from(sizes.values(), BigInt));
    const explain = () => `${this.#message()}; got ${[...sizes].map((entry) => entry.join("=")).join(", ")}`;
    return this.#library.produce("context_prepare", [this.#context, dimensions], explain);
  }

  #outputShape(n) {
    const address = this.#library.call("context_output_shape", this.#context, n);
    return this.#library.sizes(address, this.#manifest.outputs[n].shape.length);
  }

  #cacheLength(cache) {
    return Number(this.#library.call("context_state_length", this.#context, cache.number));
  }

  #message() {
    return this.#library.text(this.#library.call("context_message", this.#context));
  }
}

/** Between arrays whose shapes differ only along `axis`: the positions that both have. */
function copyFilled(from, fromShape, to, toShape, axis) {
  const [fromStride, toStride] = [fromShape, toShape].map((shape) => product(shape.slice(axis)));
  const [rows, length] = [product(fromShape.slice(0, axis)), Math.min(fromStride, toStride)];
  for (let row = 0; row < rows; row++)
    to.set(from.subarray(row * fromStride, row * fromStride + length), row * toStride);
}

/** The inputs in order, each as `{ data, shape }`. */
function checkFeed(tensors, feed) {
  const given = new Map(feed instanceof Map ? feed : Object.entries(feed ?? {}));
  const names = tensors.map(({ name }) => name);
  const unknown = [...given.keys()].find((name) => !names.includes(name));
  const missing = names.find((name) => !given.has(name));
  if (unknown !== undefined || missing !== undefined) {
    const problem = `${missing === undefined ? "unknown" : "missing"} input ${JSON.stringify(missing ?? unknown)}`;
    throw new TensorkilnError(`${problem}; the model takes ${tensors.map(describe).join(", ") || "nothing"}`);
  }
  return tensors.map((tensor) => checkInput(tensor, given.get(tensor.name)));
}

function checkInput(tensor, value) {
  const refuse = (reason) => new TensorkilnError(`input ${describe(tensor)} ${reason}`);
  const data = ArrayBuffer.isView(value) ? value : value?.data;
  // By its tag, which also holds for an array from another frame. A canvas gives its pixels clamped.
  const kind = data?.[Symbol.toStringTag]?.replace("Clamped", "");
  const Type = arrayOf(tensor);
  if (kind !== Type.name) throw refuse(`needs a ${Type.name}, got ${(data ?? value)?.constructor?.name ?? value}`);
  const fixed = tensor.shape.filter(Number.isInteger);
  if (value.shape === undefined && fixed.length + 1 < tensor.shape.length) throw refuse("needs { data, shape }");
  const shape =
    value.shape ??
    tensor.shape.map((size) => (Number.isInteger(size) ? size : Math.floor(data.length / product(fixed))));
  const isOpen = (axis) => typeof tensor.shape[axis] === "string";
  const fits = (size, axis) => (isOpen(axis) ? Number.isSafeInteger(size) && size >= 0 : size === tensor.shape[axis]);
  if (!Array.isArray(shape) || shape.length !== tensor.shape.length || !shape.every(fits)) {
    throw refuse(`cannot have the shape [${shape}]`);
  }
  if (product(shape) !== data.length)
    throw refuse(`has ${data.length} elements, and [${shape}] needs ${product(shape)}`);
  return { data: new Type(data.buffer, data.byteOffset, data.length), shape };
}

function bindDimensions(tensors, inputs) {
  const sizes = new Map();
  tensors.forEach((tensor, n) => {
    tensor.shape.forEach((name, axis) => {
      if (typeof name !== "string") return;
      const size = inputs[n].shape[axis];
      if ((sizes.get(name) ?? size) !== size) {
        throw new TensorkilnError(
          `input ${describe(tensor)} has ${name}=${size}, but it is ${sizes.get(name)} elsewhere`,
        );
      }
      sizes.set(name, size);
    });
  });
  return sizes;
}

/** Zeros at the typical sizes, to try a model out or to warm it up. */
export function zeros(model) {
  const typical = new Map(model.dimensions.map(({ name, typical }) => [name, typical]));
  const entries = model.inputs.map((tensor) => {
    const shape = tensor.shape.map((size) => typical.get(size) ?? size);
    return [tensor.name, { data: new (arrayOf(tensor))(product(shape)), shape }];
  });
  return Object.fromEntries(entries);
}
