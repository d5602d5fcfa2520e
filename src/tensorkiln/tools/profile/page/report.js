// The parts of the report, drawn from the profile's JSON.

const BOUNDS = {
  compute: "arithmetic",
  bandwidth: "memory traffic",
  imbalance: "threads wait for each other",
  overhead: "too little work to matter",
};

const profile = JSON.parse(byId("data").textContent);
const peak = profile.ceilings.flops_per_second;
const kernels = profile.kernels.map((kernel) => {
  const perSecond = (amount) => (kernel.seconds ? amount / kernel.seconds : 0);
  return {
    ...kernel,
    number: parseInt(kernel.name),
    share: kernel.seconds / (profile.seconds || 1),
    saving: Math.max(kernel.seconds - kernel.ceiling_seconds, 0),
    reached: perSecond(kernel.ceiling_seconds),
    intensity: kernel.executed_flops / (kernel.bytes || 1),
    speed: perSecond(kernel.executed_flops),
    bandwidth: perSecond(kernel.bytes),
    elements: [],
  };
});
const kernelNamed = new Map(kernels.map((kernel) => [kernel.name, kernel]));
const runEnd = largest(profile.spans, (span) => span.end);
const timeScale = { ...linearScale(runEnd), format: (seconds) => (seconds ? duration(seconds) : "0") };

// Pointing at any element of a kernel lights up all of them.
function link(element, kernel) {
  kernel.elements.push(element);
  const choose = (on) => kernel.elements.forEach((other) => other.classList.toggle("chosen", on));
  element.addEventListener("pointerenter", () => choose(true));
  element.addEventListener("pointerleave", () => choose(false));
  return element;
}

function mark(tag, attributes, kernel, detail = "") {
  const element = link(svg(tag, { class: `mark ${kernel.bound}`, ...attributes }), kernel);
  const tooltip = byId("tooltip");
  element.addEventListener("pointermove", ({ clientX, clientY }) => {
    const verdict = `${duration(kernel.seconds)}, ${kernel.bound}, ${percent(kernel.reached)} of the ${kernel.ceiling} ceiling`;
    const lines = [verdict, detail, kernel.nodes.join(", ")].map((line) => html("span", {}, line));
    tooltip.replaceChildren(html("b", {}, kernel.name), ...lines);
    tooltip.hidden = false;
    tooltip.style.left = `${Math.max(Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 24), 0)}px`;
    tooltip.style.top = `${Math.min(clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  });
  element.addEventListener("pointerleave", () => (tooltip.hidden = true));
  element.addEventListener("click", () => {
    kernel.row.scrollIntoView({ block: "center" });
    kernel.row.animate({ background: ["var(--chosen)", "var(--chosen)", "transparent"] }, 3000);
  });
  return element;
}

function drawSummary() {
  document.title = `${profile.model}: tensorkiln profile`;
  byId("model").append(profile.model);
  const inputs = profile.inputs.map(({ name, dtype, shape }) => `${name}: ${dtype}[${shape.join(", ")}]`);
  const threads = `${profile.threads} thread${profile.threads > 1 ? "s" : ""}`;
  byId("setting").append([...inputs, threads, `medians of ${profile.runs} runs`].join(" · "));
  if (profile.warning) {
    byId("warning").append(`Warning: ${profile.warning}`);
    byId("warning").hidden = false;
  }
  const totals = {
    "One run": duration(profile.seconds),
    "At the ceilings": duration(profile.seconds - sum(kernels, (kernel) => kernel.saving)),
    "Arithmetic done": withPrefix(sum(kernels, (kernel) => kernel.executed_flops), "FLOP"),
    Kernels: kernels.length,
    Arena: size(profile.arena_bytes),
  };
  for (const [name, value] of Object.entries(totals)) {
    byId("totals").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
  for (const [bound, meaning] of Object.entries(BOUNDS)) {
    const control = bound === "overhead" ? profile.control_seconds / (profile.seconds || 1) : 0;
    const share = control + sum(kernels, (kernel) => (kernel.bound === bound ? kernel.share : 0));
    byId("shares").append(html("div", { class: bound, style: `width: ${100 * share}%` }));
    byId("legend").append(html("li", { class: `tag ${bound}` }, `${bound} ${percent(share)}`, html("small", {}, meaning)));
  }
}

function drawRoofline() {
  const chart = byId("roofline"), levels = profile.ceilings.levels;
  const dots = kernels.filter((kernel) => kernel.speed > 0).sort((a, b) => b.seconds - a.seconds);
  const intensities = [...dots.map((kernel) => kernel.intensity), ...levels.map((level) => peak / level.read)];
  const across = logScale(Math.min(...intensities, peak / levels[0].read / 4) / 1.2, 3 * Math.max(...intensities));
  // Kernels too short to matter would stretch the axis, so they lie on its floor.
  const notable = dots.filter((kernel) => kernel.share > 0.002);
  const up = logScale(Math.min(peak / 20, ...notable.map((kernel) => kernel.speed)) / 1.1, 1.8 * peak);
  const { x, y } = drawAxes(
    chart,
    { ...across, format: digits, title: "arithmetic intensity, FLOP per byte" },
    { ...up, format: (speed) => digits(speed / 1e9), title: "GFLOP/s" },
  );
  for (const [number, level] of levels.entries()) {
    const start = Math.max(across.low, up.low / level.read), ridge = peak / level.read;
    const [x1, y1, x2, y2] = [x(start), y(start * level.read), x(ridge), y(peak)];
    const transform = `translate(${x1} ${y1}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`;
    // Neighbours' labels are staggered, since their slopes may lie close together.
    const label = { class: "label", transform, x: number % 2 ? 90 : 10, y: -4 };
    chart.append(
      svg("path", { class: "roof", d: `M${x1} ${y1} L${x2} ${y2} H${x(across.high)}` }),
      svg("text", label, `${level.name} ${withPrefix(level.read, "B/s")}`),
    );
  }
  const corner = { class: "label", x: x(across.high), y: y(peak) - 8, "text-anchor": "end" };
  chart.append(svg("text", corner, `FMA peak ${withPrefix(peak, "FLOP/s")}`));
  for (const kernel of dots) {
    const place = { cx: x(kernel.intensity), cy: y(Math.max(kernel.speed, up.low)), r: 2.5 + 16 * Math.sqrt(kernel.share) };
    chart.append(mark("circle", place, kernel, `${withPrefix(kernel.speed, "FLOP/s")} at ${digits(kernel.intensity)} FLOP/B`));
  }
}

function box({ x, y }, { start, end }, low, high) {
  const atLeastVisible = (length) => Math.max(length, 0.5);
  return { x: x(start), width: atLeastVisible(x(end) - x(start)), y: y(high), height: atLeastVisible(y(low) - y(high)) };
}

function drawTimeline() {
  const chart = byId("timeline"), threads = profile.threads, MOST_LABELS = 8;
  const ticks = [...Array(threads).keys()].filter((thread) => thread % Math.ceil(threads / MOST_LABELS) === 0);
  const tracks = { ticks, share: (thread) => 1 - (thread + 0.5) / threads, format: (thread) => `thread ${thread}` };
  const axes = drawAxes(chart, timeScale, tracks);
  byId("loops").hidden = kernels.every((kernel) => kernel.calls <= 1);
  for (const span of profile.spans) {
    chart.append(mark("rect", box(axes, span, span.thread + 0.42, span.thread - 0.42), kernelNamed.get(span.kernel)));
  }
}

function drawArena() {
  const chart = byId("arena"), offsets = linearScale(profile.arena_bytes);
  const axes = drawAxes(chart, timeScale, { ...offsets, ticks: offsets.ticks.filter(Number.isInteger), format: size });
  for (const block of profile.arena) {
    const place = box(axes, block, block.offset, block.offset + block.bytes);
    chart.append(mark("rect", place, kernelNamed.get(block.kernel), `${size(block.bytes)} for ${duration(block.end - block.start)}`));
  }
  if (!profile.arena.length) {
    const middle = { class: "label", x: "54%", y: "48%", "text-anchor": "middle" };
    chart.append(svg("text", middle, "This model stores no intermediate tensors."));
  }
}

function drawBatches() {
  const chart = byId("batches"), batches = profile.batches;
  byId("batching").hidden = !batches.length;
  const { x, y } = drawAxes(
    chart,
    { ...linearScale(1.1 * largest(batches, (b) => b.seconds)), format: timeScale.format, title: "latency" },
    { ...linearScale(1.25 * largest(batches, (b) => b.items_per_second)), format: digits, title: "items per second" },
  );
  const points = batches.map((timing) => [x(timing.seconds), y(timing.items_per_second)]);
  chart.append(svg("polyline", { class: "roof", points: points.join(" ") }));
  points.forEach(([cx, cy], i) => {
    const label = svg("text", { class: "label", x: cx, y: cy - 10, "text-anchor": "middle" }, `batch ${batches[i].batch}`);
    chart.append(svg("circle", { cx, cy, r: 4, fill: "currentColor" }), label);
  });
}

const note = (text) => html("small", {}, text);
const nodeList = ({ nodes }) => html("small", { class: "nodes", title: nodes.join("\n") }, nodes.join(", "));
const meter = (share) => html("span", { class: "meter", style: `--full: ${percent(share)}` });
const calls = (k) => (k.calls === 1 ? "" : note(k.calls ? `${k.calls} calls` : "not run"));
const nominal = (k) => (k.flops === k.executed_flops ? "" : note(`for ${withPrefix(k.flops, "FLOP")}`));

const COLUMNS = [
  { title: "Kernel", key: "number", isText: true, show: (k) => [html("b", {}, k.name), nodeList(k)] },
  { title: "Bound", key: "bound", isText: true, show: (k) => [html("span", { class: "tag" }, k.bound)] },
  { title: "To save", key: "saving", show: (k) => [duration(k.saving)] },
  { title: "Time", key: "seconds", show: (k) => [duration(k.seconds), calls(k)] },
  { title: "Share", key: "share", show: (k) => [`${(100 * k.share).toFixed(1)}%`] },
  { title: "Of ceiling", key: "reached", show: (k) => [`${percent(k.reached)} ${k.ceiling}`, meter(k.reached)] },
  { title: "Arithmetic", key: "executed_flops", show: (k) => [withPrefix(k.executed_flops, "FLOP"), nominal(k)] },
  { title: "Of FMA peak", key: "speed", show: (k) => [percent(k.speed / peak)] },
  { title: "Bytes", key: "bytes", show: (k) => [size(k.bytes)] },
  { title: "Bandwidth", key: "bandwidth", show: (k) => [withPrefix(k.bandwidth, "B/s")] },
  { title: "FLOP/B", key: "intensity", show: (k) => [digits(k.intensity)] },
  { title: "Idle", key: "idle_share", show: (k) => [percent(k.idle_share)] },
];

function drawTable() {
  const table = byId("kernels"), headings = table.tHead.rows[0];
  const alignment = (column) => ({ class: column.isText ? "text" : "" });
  for (const kernel of kernels) {
    const cells = COLUMNS.map((column) => html("td", alignment(column), ...column.show(kernel)));
    kernel.row = link(html("tr", { class: kernel.bound }, ...cells), kernel);
  }
  for (const column of COLUMNS) {
    const heading = html("th", alignment(column), html("button", {}, column.title));
    const sort = () => {
      const ascends = heading.ariaSort ? heading.ariaSort === "descending" : column.isText;
      for (const other of headings.cells) other.ariaSort = null;
      heading.ariaSort = ascends ? "ascending" : "descending";
      const order = (a, b) => (a[column.key] > b[column.key]) - (a[column.key] < b[column.key]);
      kernels.sort((a, b) => (ascends ? order(a, b) : order(b, a)));
      table.tBodies[0].replaceChildren(...kernels.map((kernel) => kernel.row));
    };
    heading.addEventListener("click", sort);
    headings.append(heading);
    if (column.key === "saving") sort();
  }
}

drawSummary();
drawRoofline();
drawTimeline();
drawArena();
drawBatches();
drawTable();
