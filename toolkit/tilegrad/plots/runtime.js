// Draws Plotly figures for the widgets, for a saved notebook and for the report. A page has one copy of it.
globalThis.tilegradRuntime1 ??= (() => {
  const CONFIG = { displaylogo: false, showSendToCloud: false, doubleClick: "autosize" };
  const PLOTLY_TYPE = "application/vnd.plotly.v1+json";
  const mounted = new Set();
  let accept, probing, starting, isOnItsWay;
  const offered = new Promise((resolve) => (accept = resolve));

  /** Text from gzip, given as bytes or as base64. */
  function unpack(packed) {
    const bytes = typeof packed === "string" ? Uint8Array.from(atob(packed), (each) => each.charCodeAt(0)) : packed;
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  }

  /** JupyterLab and Voila have Plotly's own extension, which starts its copy of the script on its first figure. */
  async function fromExtension() {
    const extension = (await globalThis._JUPYTERLAB["jupyterlab-plotly"].get("./mimeExtension"))();
    const renderer = extension.rendererFactory.createRenderer({ mimeType: PLOTLY_TYPE });
    await renderer.renderModel({ data: { [PLOTLY_TYPE]: { data: [], layout: {} } }, setData() {} });
  }

  /** Nothing here has a time limit, so a slow machine draws late but never fails. */
  async function load(ask) {
    const isUsable = () => parseInt(globalThis.Plotly?.version) >= 3;
    if (!isUsable()) await (probing ??= fromExtension().catch(() => {}));
    if (!isUsable()) {
      if (ask && !isOnItsWay) {
        isOnItsWay = true;
        ask();
      }
      await (starting ??= offered.then(unpack).then((script) => (0, eval)(script)));
    }
    return globalThis.Plotly;
  }

  function offer(packed) {
    isOnItsWay = true;
    accept(packed);
  }

  function background(element) {
    for (let each = element; each; each = each.parentElement) {
      const colour = getComputedStyle(each).backgroundColor;
      const [red, green, blue, alpha = 1] = colour.match(/[\d.]+/g).map(Number);
      if (alpha > 0.5) return { colour, isDark: 0.3 * red + 0.59 * green + 0.11 * blue < 128 };
    }
    return { colour: "white", isDark: false };
  }

  /** Figures are written for white paper. The keys are the colours of plots/style.py that depend on it. */
  function themed(text, { colour, isDark }) {
    const swaps = new Map(isDark ? [["white", colour], ["#222222", "#e4e4e4"], ["#663300", "#b98a5a"]] : []);
    const figure = JSON.parse(text, (key, value) => (key.endsWith("color") && swaps.get(value)) || value);
    const axis = { gridcolor: "rgba(128,128,128,0.2)", tickcolor: "#888", linecolor: "#888", zerolinecolor: "#888" };
    const own = figure.layout.template ?? {};
    figure.layout.template = { ...own, layout: { xaxis: axis, yaxis: axis, ...own.layout } };
    return figure;
  }

  /** A place for one figure after another. It draws only while it can be seen, and only the newest. */
  function mount(element, { ask, onPlot } = {}) {
    const plot = element.appendChild(document.createElement("div"));
    let text, marks = [], shapes = [], drawn = {}, queue = Promise.resolve();

    async function draw() {
      if (!text || !element.clientWidth) return;
      const Plotly = await load(ask);
      const paper = background(element);
      const wanted = { text, marks, paper: paper.colour, width: element.clientWidth };
      if (!wanted.width) return;
      const overlay = themed(JSON.stringify({ layout: { shapes: marks } }), paper).layout.shapes;
      if (drawn.text !== text || drawn.paper !== wanted.paper) {
        const { data, layout } = themed(text, paper);
        const isNew = !plot.on;
        shapes = layout.shapes ?? [];
        const sized = { ...layout, shapes: [...shapes, ...overlay], width: layout.width ?? wanted.width };
        await Plotly.react(plot, data, sized, CONFIG);
        if (isNew) onPlot?.(plot);
      } else {
        if (drawn.width !== wanted.width && !JSON.parse(text).layout.width) {
          await Plotly.relayout(plot, { width: wanted.width });
        }
        if (drawn.marks !== marks) await Plotly.relayout(plot, { shapes: [...shapes, ...overlay] });
      }
      drawn = wanted;
    }

    const refresh = () => (queue = queue.then(draw).catch(console.error));
    const sizes = new ResizeObserver(refresh);
    sizes.observe(element);
    mounted.add(refresh);
    return {
      /** `packed` is a figure's JSON in gzip, or a promise of its text. */
      show(packed) {
        queue = queue.then(async () => (text = await (packed.then ? packed : unpack(packed))));
        refresh();
      },
      mark(shapes) {
        marks = shapes;
        refresh();
      },
      remove() {
        sizes.disconnect();
        mounted.delete(refresh);
        text = undefined;
        queue.then(() => plot.on && globalThis.Plotly.purge(plot));
      },
    };
  }

  /** An output of a notebook cell, which may be rendered again with another figure. */
  function output(host, packed, savedClass) {
    const element = host.jquery ? host[0] : host;
    element.tilegradPlace?.remove();
    element.replaceChildren();
    element.style.overflow = "hidden";
    if (savedClass) element.classList.add(savedClass);
    if (!packed) return;
    const place = (element.tilegradPlace = mount(element.appendChild(document.createElement("div"))));
    // A live view hides its saved figures, and is given a moment to do so.
    setTimeout(() => place.show(packed), savedClass ? 500 : 0);
  }

  // A theme's stylesheet arrives some time after the page says that it has changed.
  const refreshAll = () => mounted.forEach((refresh) => refresh());
  new MutationObserver(refreshAll).observe(document.body, { attributes: true });
  document.addEventListener("load", refreshAll, true);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refreshAll);

  return { mount, output, offer };
})();
