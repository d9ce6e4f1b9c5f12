export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Something read from the server: its last `value`, and the `error` of the last read. A reply never replaces a newer one. */
export class Resource {
  value = null;
  error = null;
  #load;
  #changed;
  #reads = 0;
  #shown = 0;

  constructor(load, changed) {
    [this.#load, this.#changed] = [load, changed];
  }

  async refresh() {
    const read = ++this.#reads;
    const outcome = await this.#load().then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    if (read <= this.#shown) return;
    this.#shown = read;
    Object.assign(this, outcome);
    this.#changed();
  }

  /** Read anew, because what is asked for is now something else. */
  reset() {
    this.value = this.error = null;
    this.#shown = this.#reads;
    return this.refresh();
  }
}

const MAX_PAGE = 1000;

/** The first `limit` items of a paged route, with `hasMore`. `page(query)` reads one page. */
export class Listing extends Resource {
  constructor(page, changed, size) {
    super(() => firstItems(page, this.limit), changed);
    this.limit = this.size = size;
  }

  more() {
    this.limit += this.size;
    return this.refresh();
  }

  reset() {
    this.limit = this.size;
    return super.reset();
  }
}

async function firstItems(page, limit) {
  const items = [];
  let cursor;
  do {
    const reply = await page({ limit: Math.min(limit - items.length, MAX_PAGE), cursor });
    items.push(...reply.items);
    cursor = reply.next_cursor;
  } while (cursor && items.length < limit);
  return { items, hasMore: Boolean(cursor) };
}
