// What is remembered, by user and agent. Only the person changes whose memories are in view.

import { Listing } from "../model/resource.js";
import { button, empty, listed, searchBox } from "../parts/controls.js";
import { h, region, roving, rows, setText, show } from "../parts/dom.js";
import { icon } from "../parts/icons.js";
import { memoryRow } from "../parts/memory-row.js";

// The server's limit.
const MAX_MATCHES = 1000;

const keyOf = (owner) => JSON.stringify([owner.user_id, owner.namespace]);
const userName = (user) => (user === null ? "Common to all users" : `User ${user}`);
const placeName = (owner) => (owner.agent_id ? `private to ${owner.agent_id}` : `namespace ${owner.namespace}`);

export function memoryPanel(root, app) {
  const get = (query) => app.api.call("GET", ["memory", "owners"], { query });
  // With many users, the open session's may be on no page that was read.
  const readOwners = async (query) => {
    if (userFilter) return get({ ...query, q: userFilter });
    const [own, all] = await Promise.all([query.cursor ? null : get({ user: app.session.user }), get(query)]);
    return { ...all, items: [...(own?.items ?? []), ...all.items] };
  };
  const owners = new Listing(readOwners, app.changed, 100);
  const shelf = memoryShelf(app, () => owners.refresh());
  let owner, readAt, user, userFilter = "";

  const [ownerList, blank] = [h("ul", { "aria-label": "Users and agents" }), h("div")];
  const syncOwners = rows(ownerList, ownerRow, (row) => row.heading ?? keyOf(row));
  const noOwners = () => userFilter && h("p.empty", {}, `No user with memories has “${userFilter}” in their id.`);
  const left = listed(owners, ownerList, (items) => syncOwners(withHeadings(withOwnerInView(items))), noOwners);
  const filter = searchBox("Filter by user", (typed) => ((userFilter = typed), owners.reset()));
  left.element.classList.add("owners");
  left.element.prepend(filter);
  const panes = h("div.panes", {}, left.element, shelf.element);
  show(root, blank, panes);
  const settle = roving(ownerList, ".choice", (choice) => choice.click());
  const drawBlank = region(blank);

  /** The server no longer lists an owner whose last entry is gone. */
  function withOwnerInView(items) {
    const isMissing = owner && owners.value && !userFilter && !items.some((one) => keyOf(one) === keyOf(owner));
    return isMissing ? [{ ...owner, entries: owners.value.hasMore ? "" : 0 }, ...items] : items;
  }

  function ownerRow(row) {
    if (row.heading) return { element: h("li", {}, h("h3.clipped", { title: row.heading }, row.heading)) };
    const count = h("span.figure");
    const attributes = { type: "button", title: `${userName(row.user_id)}, ${placeName(row)}`, onclick: () => ((owner = row), app.changed()) };
    const name = row.namespace.replace(/^agent-runtime:/, "");
    const choice = h("button.choice", attributes, icon(row.agent_id ? "agent" : "memory"), h("span.clipped", {}, name), count);
    const update = (now) => {
      choice.ariaCurrent = Boolean(owner) && keyOf(now) === keyOf(owner);
      setText(count, String(now.entries));
    };
    return { element: h("li", {}, choice), update };
  }

  return () => {
    const hasMemory = app.about.value?.has_memory;
    if (user !== app.session.user) [user, owner] = [app.session.user, undefined];
    if (hasMemory && readAt !== `${app.beat} ${user}`) {
      readAt = `${app.beat} ${user}`;
      owners.refresh();
    }
    const all = owners.value?.items ?? [];
    owner ??= all.find((one) => one.user_id === user);
    const isEmpty = hasMemory === false || (owners.value?.items.length === 0 && !owner && !userFilter);
    [panes.hidden, filter.hidden] = [isEmpty, !app.isOperator];
    drawBlank([isEmpty, hasMemory], () => isEmpty && nothing(hasMemory));
    left.render(userFilter);
    shelf.render(user, owner, owner && all.find((one) => keyOf(one) === keyOf(owner))?.entries);
    settle();
  };
}

/** One owner's entries, under that owner's name. */
function memoryShelf(app, refreshOwners) {
  let owner, readAt, text = "", shown = [], wantsLatest = false;
  /** The edits that are not saved, by entry. They outlast a search, and a look at another owner. */
  const drafts = new Map();
  const deleted = new Set();
  const read = (query) => {
    const place = owner.agent_id ? { agent: owner.agent_id, include_shared: false } : { namespace: owner.namespace };
    return app.api.call("GET", ["memory", "entries"], { query: { ...query, ...place, user: owner.user_id, q: text || null } });
  };
  const entries = new Listing(read, app.changed, 50);
  const restart = () => ((shown = []), owner && entries.reset(), app.changed());

  const heading = h("h3.clipped", { tabindex: -1 });
  const latest = button("Show changes", () => ((wantsLatest = true), heading.focus(), app.changed()), { kind: "link" });
  const list = h("ul.memories", { "aria-label": "Memories" });
  const create = (entry) => memoryRow(entry, { app, agent: owner.agent_id, drafts, onDeleted });
  const syncEntries = rows(list, create, (entry) => `${keyOf(owner)} ${entry.id}`);
  const noEntries = () => (text ? empty("search", "Nothing found", "No memory here matches that.") : empty("memory", "No memories", "This list is empty."));
  const right = listed(entries, list, sync, noEntries);
  const limit = h("p.empty", {}, `These are the best ${MAX_MATCHES.toLocaleString("en")} matches. Add a word to find others.`);
  right.element.prepend(list);
  right.element.append(limit);
  const searchBar = h("div.toolbar", {}, searchBox("Search memory", (typed) => ((text = typed), restart())));
  const noOwner = empty("memory", "Nothing is remembered", "This user has no memories. Choose an owner from the list.");

  function onDeleted(id, row) {
    const neighbour = row.nextElementSibling ?? row.previousElementSibling;
    (neighbour?.querySelector("textarea, footer button") ?? heading).focus();
    deleted.add(id);
    app.changed();
    entries.refresh();
    refreshOwners();
  }

  /** While the person is at work in the list, its rows keep their places, and only further pages are added. */
  function sync(items) {
    const current = items.filter(({ id }) => !deleted.has(id));
    const byId = new Map(current.map((entry) => [entry.id, entry]));
    const before = shown.filter(({ id }) => !deleted.has(id)).map((entry) => byId.get(entry.id) ?? entry);
    const isInUse = list.matches(":hover, :focus-within") || right.element.scrollTop > 0 || before.some(({ id }) => drafts.has(id));
    if (isInUse && !wantsLatest && before.length > 0) {
      const known = new Set(before.map(({ id }) => id));
      const last = current.findLastIndex(({ id }) => known.has(id));
      shown = last < 0 ? before : [...before, ...current.slice(last + 1)];
    } else {
      shown = [...before.filter(({ id }) => drafts.has(id) && !byId.has(id)), ...current];
    }
    wantsLatest = false;
    latest.hidden = shown.length === current.length && shown.every((entry, index) => entry === current[index]);
    syncEntries(shown);
  }

  function render(user, chosen, count) {
    // A search may call an embedding model, so it is not repeated with each poll.
    const now = text ? count : app.beat;
    const moved = (chosen && keyOf(chosen)) !== (owner && keyOf(owner));
    owner = chosen;
    if (moved) restart();
    else if (owner && now !== readAt) entries.refresh();
    readAt = now;
    heading.title = owner ? `${userName(owner.user_id)} · ${placeName(owner)}` : userName(user);
    setText(heading, heading.title);
    [searchBar.hidden, right.element.hidden, noOwner.hidden] = [!owner, !owner, Boolean(owner)];
    if (owner) right.render(text);
    else latest.hidden = true;
    limit.hidden = !text || shown.length < MAX_MATCHES;
  }
  return { element: h("div", {}, h("div.toolbar.heading", {}, heading, latest), searchBar, right.element, noOwner), render };
}

function nothing(hasMemory) {
  if (!hasMemory) return empty("memory", "This app has no memory", "Give its Runner a memory=, and what the agents remember shows here.");
  return empty("memory", "Nothing is remembered yet", "What the agents remember shows here, by user and agent.");
}

function withHeadings(owners) {
  const distinct = new Map(owners.map((owner) => [keyOf(owner), owner])).values();
  return [...Map.groupBy(distinct, (owner) => owner.user_id)].flatMap(([user, group]) => [
    { heading: userName(user) },
    ...group.toSorted((a, b) => a.namespace.localeCompare(b.namespace)),
  ]);
}
