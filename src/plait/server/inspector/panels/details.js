// The tabs beside the graph. Only the open one is drawn.

import { TABS } from "../model/app.js";
import { h, roving, setText, show } from "../parts/dom.js";
import { icon } from "../parts/icons.js";
import { inboxPanel } from "./inbox.js";
import { memoryPanel } from "./memory.js";
import { schedulesPanel } from "./schedules.js";
import { statePanel } from "./state.js";
import { timelinePanel } from "./timeline.js";

const PANELS = { timeline: timelinePanel, state: statePanel, inbox: inboxPanel, memory: memoryPanel, schedules: schedulesPanel };

export function detailsPanel(root, app) {
  const count = h("span.count");
  const tabs = TABS.map((name) => {
    const attributes = { type: "button", role: "tab", id: `${name}-tab`, "aria-controls": name, onclick: () => app.showTab(name) };
    const tab = h("button", attributes, icon(name), name[0].toUpperCase() + name.slice(1), name === "inbox" && count);
    const panel = h("div", { role: "tabpanel", id: name, "aria-labelledby": tab.id });
    return { name, tab, panel, render: PANELS[name](panel, app) };
  });
  const bar = h("div.toolbar", { role: "tablist", "aria-label": "Details" }, tabs.map(({ tab }) => tab));
  show(root, bar, tabs.map(({ panel }) => panel));
  const settle = roving(bar, '[role="tab"]', (tab) => tab.click());

  return () => {
    setText(count, app.waiting);
    for (const { name, tab, panel, render } of tabs) {
      tab.ariaSelected = name === app.tab;
      panel.hidden = name !== app.tab;
      if (!panel.hidden) render();
    }
    settle();
  };
}
