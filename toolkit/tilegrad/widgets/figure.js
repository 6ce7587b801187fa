// The figure and its marks arrive in stock widgets. anywidget drops every update of a widget whose script took over
// two seconds to start, which on a busy machine any script can.
const FAR_PX = 400;

export default {
  async render({ model, el }) {
    const [figure, marks] = await Promise.all(model.get("_carriers").map((id) => model.widget_manager.get_model(id)));

    function listen(plot) {
      plot.on("plotly_click", ({ points: [point], event }) => {
        // On a chart with many lanes, the style sheet moves the details up or down to the bar.
        const { top, bottom } = el.getBoundingClientRect();
        const [above, below] = [event.clientY - top, bottom - event.clientY];
        el.parentElement.style.setProperty("--tilegrad-drop", `${above > FAR_PX ? above - FAR_PX / 2 : 0}px`);
        el.parentElement.style.setProperty("--tilegrad-rise", `${below > FAR_PX ? 24 - below : 0}px`);
        model.send({ click: { x: point.x, data: point.customdata } });
      });
      plot.on("plotly_relayout", (change) => {
        if (change["xaxis.autorange"]) model.send({ zoom: null });
        else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) {
          model.send({ zoom: plot.layout.xaxis.range });
        }
      });
    }

    const place = tilegradRuntime1.mount(el, { ask: () => model.send({ script: true }), onPlot: listen });
    const handlers = [
      [figure, "change:value", () => figure.get("value").byteLength && place.show(figure.get("value"))],
      [marks, "change:value", () => place.mark(JSON.parse(marks.get("value")))],
      [figure, "msg:custom", (_content, buffers) => buffers && tilegradRuntime1.offer(buffers[0])],
    ];
    for (const [source, event, handler] of handlers) {
      source.on(event, handler);
      handler();
    }
    return () => {
      for (const [source, event, handler] of handlers) source.off(event, handler);
      place.remove();
    };
  },
};
