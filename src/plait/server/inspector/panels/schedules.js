// One user's schedules: to read, add, change and remove.

import { Listing } from "../model/resource.js";
import { button, dialog, empty, field, iconButton, listed } from "../parts/controls.js";
import { h, region, rows, setText, show } from "../parts/dom.js";
import { clearComplaints, complain, reveal } from "../parts/form.js";
import { clip, localTime, plural } from "../parts/format.js";
import { longText } from "../parts/tree.js";

const textOf = ({ parts }) => parts.map((part) => part.text ?? "").join("");
const filesOf = ({ parts }) => parts.filter((part) => part.text == null);

export function schedulesPanel(root, app) {
  let user, sessionUser, readAt;
  const schedules = new Listing(() => app.api.call("GET", ["users", user, "schedules"]), app.changed, Infinity);
  const heading = h("h3.clipped", { tabindex: -1 });
  const userBox = h("input", { "aria-label": "Whose schedules", spellcheck: "false", onchange: () => showUser(userBox.value.trim() || sessionUser) });
  const add = button("New", () => edit(user), { glyph: "plus", "aria-label": "New schedule" });
  const list = h("ul.schedules", { "aria-label": "Schedules" });
  const syncRows = rows(list, row, (schedule) => JSON.stringify([schedule.user_id, schedule.name]));
  const { element, render } = listed(schedules, list, syncRows, () =>
    empty("schedules", "No schedules", "A schedule sends the agent a message at set times, such as each morning."),
  );
  const toolbar = h("div.toolbar.heading", {}, heading, userBox, add);
  const closed = empty("schedules", "Schedules are for operators", "This app has not opened them to its users.");
  show(root, toolbar, element, closed);

  function showUser(id) {
    user = userBox.value = id;
    readAt = app.beat;
    schedules.reset();
    app.changed();
  }

  async function edit(owner, schedule) {
    if (await scheduleDialog(app.api, owner, schedule)) schedules.refresh();
  }

  function row(first) {
    const { user_id: owner, name } = first;
    let schedule = first;
    const remove = async () => {
      const submit = () => app.api.call("DELETE", ["users", owner, "schedules", name]);
      const text = `${schedule.cron}: ${clip(textOf(schedule.message), 300)}`;
      if (!(await dialog({ title: `Delete the schedule “${name}” of ${owner}?`, text, action: "Delete", kind: "danger", submit }))) return;
      ((item.nextElementSibling ?? item.previousElementSibling)?.querySelector("button") ?? add).focus();
      schedules.refresh();
    };
    const tools = [iconButton("edit", `Edit ${name}`, () => edit(owner, schedule)), iconButton("trash", `Delete ${name}`, remove)];
    const facts = h("dl.facts");
    const draw = region(facts);
    const item = h("li.schedule", {}, h("header", {}, h("strong.text", { dir: "auto" }, name), tools), facts);
    const update = (now) => {
      schedule = now;
      draw(now, () => describe(now, app));
    };
    return { element: item, update };
  }

  return () => {
    const about = app.about.value;
    const isOpen = app.isOperator || Boolean(about?.user_schedules);
    [toolbar.hidden, element.hidden, closed.hidden, userBox.hidden] = [!isOpen, !isOpen, isOpen || !about, !app.isOperator];
    if (!isOpen) return;
    const current = about.user_id ?? app.session.user;
    if (sessionUser !== current) showUser((sessionUser = current));
    else if (readAt !== app.beat) schedules.refresh();
    readAt = app.beat;
    setText(heading, `Schedules of ${user}`);
    render();
  };
}

function describe({ cron, timezone, next_at, message, user_id, session_id, last_session_id }, app) {
  const files = filesOf(message).length;
  const known = Object.entries({
    When: [h("code", {}, cron), ` in ${timezone}`],
    Next: `${localTime(next_at)}, your time`,
    Message: [longText(textOf(message)), files > 0 && h("small", {}, `With ${plural(files, "file")}`)],
    "Sent to": session_id ? `Session ${session_id}` : "A new session each time",
    "Last run": last_session_id && button(last_session_id, () => app.open(user_id, last_session_id), { kind: "link", title: "Open this session" }),
  });
  return known.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]);
}

/** Add a schedule for `user`, or change `schedule`. Resolves to whether it was saved. */
function scheduleDialog(api, user, schedule) {
  const input = (value, required = true) => h("input", { value, required, spellcheck: "false" });
  const [name, cron, session] = [input(), input(schedule?.cron), input(schedule?.session_id, false)];
  const timezone = input(schedule?.timezone ?? Intl.DateTimeFormat().resolvedOptions().timeZone);
  const text = h("textarea", { rows: 3, dir: "auto" }, schedule && textOf(schedule.message));
  const files = schedule ? filesOf(schedule.message) : [];
  text.required = files.length === 0;
  const body = h(
    "div.fields",
    {},
    !schedule && field("Name", name),
    field("Cron line", cron, "Minute, hour, day, month and weekday. 0 9 * * 1-5 is nine on weekdays."),
    field("Time zone", timezone),
    field("Message to send", text),
    field("Session (optional)", session, "Without one, each time gets a new session."),
  );

  function refuse(control, message) {
    complain(control.parentElement, message);
    reveal(control.parentElement);
    throw new Error("The schedule was not saved.");
  }

  async function submit() {
    clearComplaints(body);
    const path = ["users", user, "schedules"];
    // The server would replace a schedule of the same name.
    if (!schedule && (await api.call("GET", path)).items.some((other) => other.name === name.value)) {
      refuse(name, "There is a schedule of this name already.");
    }
    const message = { parts: [...(text.value ? [{ text: text.value }] : []), ...files] };
    const request = { cron: cron.value, timezone: timezone.value.trim(), session_id: session.value || null, message };
    await api.call("PUT", [...path, schedule?.name ?? name.value], { body: request }).catch((error) => {
      if (error.message.includes("is not a cron line")) refuse(cron, error.message);
      if (error.message.includes("is not a time zone")) refuse(timezone, error.message);
      throw error;
    });
  }
  return dialog({ title: schedule ? `Change the schedule “${schedule.name}” of ${user}` : `New schedule for ${user}`, body, action: "Save", submit });
}
