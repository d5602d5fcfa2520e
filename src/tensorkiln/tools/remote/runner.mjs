// runner.c for WebAssembly modules, in Node. Each module has a memory of its own, which goes when it is unloaded.
import fs from "node:fs";
import os from "node:os";
import { Worker, isMainThread, parentPort } from "node:worker_threads";

const [PAGE, MOST_CALLS, HEARTBEAT_MILLISECONDS] = [1 << 16, 1 << 16, 500];
const NOTHING = new Uint8Array();
const modules = new Map();
let loads = 0;

function receive(bytes) {
  for (let done = 0, count; done < bytes.length; done += count) {
    count = fs.readSync(0, bytes, done, Math.min(bytes.length - done, 1 << 30));
    if (count === 0) process.exit(0);
  }
  return bytes;
}

function reply(kind, value, payload = NOTHING) {
  const header = new Uint8Array(BigUint64Array.of(BigInt(value), BigInt(payload.length)).buffer);
  parentPort.postMessage(new Uint8Array(Buffer.concat([Buffer.from(kind), header, payload])));
}

function allocate({ exports, spare }, size) {
  const pages = Math.ceil(size / PAGE);
  try {
    return spare.get(pages)?.pop() ?? exports.memory.grow(pages) * PAGE;
  } catch {
    return 0;
  }
}

function call(called, values, nanoseconds) {
  const times = [];
  let [now, result] = [process.hrtime.bigint(), 0];
  const deadline = now + BigInt(nanoseconds);
  do {
    const start = now;
    result = called(...values) ?? 0;
    times.push((now = process.hrtime.bigint()) - start);
  } while (now < deadline && times.length < MOST_CALLS);
  return [typeof result === "bigint" ? result : result >>> 0, new Uint8Array(BigInt64Array.from(times).buffer)];
}

function answer([operation, handle, payloadSize, nanoseconds, ...values]) {
  const [module, payload, [address, size]] = [modules.get(handle), receive(new Uint8Array(payloadSize)), values];
  const memory = (length) => new Uint8Array(module.exports.memory.buffer, address, length);
  const operations = {
    describe() {
      const facts = `tiers: 1\ncpus: 1\nbrand: ${os.cpus()[0]?.model}\n`;
      const status = fs.existsSync("/proc/self/status") ? fs.readFileSync("/proc/self/status", "latin1") : "";
      return [0, Buffer.from(`${facts}${status}VmHWM: ${process.resourceUsage().maxRSS} kB\n`)];
    },
    load() {
      modules.set(++loads, {
        exports: new WebAssembly.Instance(new WebAssembly.Module(payload)).exports,
        spare: new Map(),
      });
      return [loads];
    },
    unload: () => void modules.delete(handle),
    allocate: () => [allocate(module, size)],
    release() {
      const pages = Math.ceil(size / PAGE);
      module.spare.set(pages, [...(module.spare.get(pages) ?? []), address]);
    },
    write: () => memory(payloadSize).set(payload),
    read: () => [0, memory(size)],
    readText: () => [0, memory(memory().indexOf(0))],
    call: () => call(module.exports[Buffer.from(payload.subarray(0, -1)).toString()], values, nanoseconds),
  };
  return Object.values(operations)[operation]() ?? [0];
}

if (isMainThread) {
  // A run blocks its thread, so another serves the requests while this one writes and keeps the heartbeat.
  process.stdout.on("error", () => process.kill(process.pid, "SIGKILL"));
  process.stdout.write("tensorkiln runner 1\n");
  setInterval(() => process.stdout.write("."), HEARTBEAT_MILLISECONDS).unref();
  new Worker(new URL(import.meta.url)).on("message", (bytes) => process.stdout.write(bytes));
} else {
  for (;;) {
    const request = Array.from(new BigUint64Array(receive(new Uint8Array(80)).buffer), Number);
    try {
      reply("=", ...answer(request));
    } catch (error) {
      reply("!", 0, Buffer.from(String(error)));
    }
  }
}
