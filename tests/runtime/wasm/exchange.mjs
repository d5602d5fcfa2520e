// Runs feeds that came as JSON through a model, in Node or in a page. A run that throws gives its message.
const decode = ({ type, values, shape }) => {
  const data = globalThis[type].from(values, type.startsWith("Big") ? BigInt : Number);
  return shape ? { data, shape } : data;
};
const encode = ({ data, shape }) => ({ type: data.constructor.name, values: Array.from(data, Number), shape });
const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v)]));

export async function exchange(loader, source, feeds) {
  const { load, TensorkilnError } = await import(loader);
  const explain = (error) => (error instanceof TensorkilnError ? error.message : Promise.reject(error));
  const runAll = async (model) => {
    const results = await Promise.all(
      feeds.map(async (feed) => model.run(mapValues(feed, decode))).map((run) => run.catch(explain)),
    );
    // Encoded last, to show that a later run leaves earlier results alone.
    return results.map((result) => (typeof result === "string" ? result : mapValues(result, encode)));
  };
  return load(source ?? undefined).then(runAll, explain);
}
