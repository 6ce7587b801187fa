"""Tells the reader when the kernel is gone. Widgets would otherwise go on moving, with no effect."""

from __future__ import annotations

from tilegrad.widgets.view import ScriptedWidget

_SCRIPT = """
export default { async render({ model, el }) {
  const manager = model.widget_manager;
  const own = await manager.get_model(model.get("layout").model_id);
  const notice = Object.assign(document.createElement("div"), { className: "tilegrad-lost", role: "alert" });
  notice.textContent = "The connection to Python is lost, so the controls have no effect. " +
    "Start the server or the kernel again, then reload the page or run the cell.";
  let misses = 0;
  const timer = setInterval(() => {
    const kernel = manager.kernel;
    const isLost = !own.comm_live || (kernel && (kernel.connectionStatus !== "connected" || kernel.status === "dead"));
    misses = isLost ? misses + 1 : 0;
    if (misses === 2) el.append(notice);
    if (misses === 0) notice.remove();
  }, 1000);
  return () => clearInterval(timer);
} };
"""


class ConnectionNotice(ScriptedWidget):
    _esm = _SCRIPT
