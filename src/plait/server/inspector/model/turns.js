// Reading whole turns from anywhere in a session. `read(query)` gives a page of its events.

import { beginsTurn, Transcript } from "./transcript.js";

// Most turns fit the first page. A turn that doesn't is read in large ones.
const [PAGE, LARGE_PAGE] = [200, 1000];

/** The events of the last few turns below the `seq` `before`. */
export async function eventsBefore(read, before) {
  let events = [];
  for (let limit = PAGE; before > 1; limit = LARGE_PAGE) {
    const page = await read({ before, limit });
    events = page.concat(events);
    before = page[0]?.seq ?? 1;
    const start = page.findIndex(beginsTurn);
    if (start >= 0 && before > 1) return events.slice(start);
  }
  return events;
}

/** The turn that an event is in, which must not be the session's latest. */
export async function turnOfEvent(read, seq) {
  let events = await eventsBefore(read, seq + 1);
  for (let limit = PAGE, isWhole = false; !isWhole; limit = LARGE_PAGE) {
    const page = await read({ after: events.at(-1).seq, limit });
    const next = page.findIndex(beginsTurn);
    events = events.concat(next < 0 ? page : page.slice(0, next));
    isWhole = next >= 0 || !page.length;
  }
  return Transcript.ofPast(events).turnOf(seq);
}
