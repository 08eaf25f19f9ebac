// Sorting, filtering and paging. A row is {values, texts, build}; only the page on show is in the document.

const PAGE_ROWS = 40;

function compareValues(a, b) {
  return typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
}
const collator = new Intl.Collator("en", { numeric: true });

// A word is either text to look for, or a test of one column, such as seq_k>=4k.
function matcher(word, names) {
  const [, name, test, wanted] = word.match(/^([^<>=]+)(<=|>=|<|>|=)(.+)$/) ?? [];
  const column = names.indexOf(name);
  if (column < 0) return (row) => (row.haystack ??= row.texts.join("\n").toLowerCase()).includes(word);
  const number = /^\d+k$/.test(wanted) ? parseInt(wanted) * 1024 : Number(wanted);
  return ({ values: { [column]: value } }) => {
    if (value === null) return false;
    const order = typeof value === "number" ? value - number : collator.compare(value.toLowerCase(), wanted);
    return (test.includes("=") && order === 0) || (test[0] === "<" && order < 0) || (test[0] === ">" && order > 0);
  };
}

function sortOnClick(headings, rows, redraw) {
  headings.forEach((heading, column) => {
    const onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      // Empty cells go last, whichever way.
      rows.sort(({ values: { [column]: a } }, { values: { [column]: b } }) =>
        a === null || b === null ? (a === null) - (b === null) : sign * compareValues(a, b),
      );
      redraw();
    };
    heading.replaceChildren(element("button", { onclick }, ...heading.childNodes));
  });
}

function enliven(table, rows, filterable) {
  const headings = [...table.tHead.rows[0].cells];
  const names = headings.map((heading) => heading.textContent.toLowerCase().replaceAll(" ", "_"));
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  const count = element("span", { className: "count" });
  const back = element("button", {}, "Previous");
  const next = element("button", {}, "Next");
  const pageRows = filterable ? PAGE_ROWS : rows.length;

  function show(first = 0) {
    const tests = wordsOf(filter).map((word) => matcher(word, names));
    const kept = rows.filter((row) => tests.every((test) => test(row)));
    const page = kept.slice(first, first + pageRows);
    table.tBodies[0].replaceChildren(...page.map((row) => row.build()));
    count.textContent = kept.length ? `${first + 1} to ${first + page.length} of ${kept.length}` : "No rows";
    Object.assign(back, { disabled: first === 0, onclick: () => show(first - pageRows) });
    Object.assign(next, { disabled: first + pageRows >= kept.length, onclick: () => show(first + pageRows) });
    back.hidden = next.hidden = kept.length <= pageRows;
  }

  const frame = element("div", { className: "scrolls" });
  table.replaceWith(frame);
  frame.append(table);
  if (filterable) frame.before(element("div", { className: "controls" }, filter, count, back, next));
  filter.oninput = () => show();
  sortOnClick(headings, rows, show);
  show();
}

function writtenRow(row) {
  const cells = [...row.cells];
  const texts = cells.map((cell) => cell.textContent.trim());
  const number = (spelt) => (spelt ? Number(spelt) : null);
  const values = cells.map((cell, column) => ("value" in cell.dataset ? number(cell.dataset.value) : texts[column] || null));
  return { values, texts, build: () => row };
}

// Each column's name in the data, its heading, and for figures their spelling.
const RESULT_COLUMNS = [
  ["impl", "kernel"], ["device"], ["status"], ["pass"], ["dtype"], ["batch", , String], ["heads", , String],
  ["kv_heads", , String], ["seq_q", , String], ["seq_k", , String], ["head_dim", "dim", String], ["causal"],
  ["time_ms", "ms", figure], ["tflops", "TFLOP/s", figure], ["tb_per_s", "TB/s", figure],
  ["vs_baseline", "vs baseline", times], ["vs_best", "vs best", times], ["peak_memory_bytes", "memory", size],
  ["error_ratio", "error ratio", figure], ["rmse", "RMSE", figure], ["hbm_bytes", "HBM", size],
  ["roofline_share", "roofline", percent], ["tensor_pipe_share", "tensor pipe", percent], ["joules", , figure],
  ["host_ms", "host ms", figure], ["first_call_ms", "first call ms", figure], ["sm_clock_mhz", "MHz", figure],
  ["throttle_reasons", "throttled"], ["regime"], ["stale"], ["options"], ["inputs"], ["probe"], ["reason"],
  ["case_id", "case"],
];

function fillResults(table) {
  const hasValue = (name) => data.columns[name].some((value) => value || value === 0);
  const isShown = (name) => (name === "device" ? new Set(data.columns.device).size > 1 : hasValue(name));
  const columns = RESULT_COLUMNS.filter(([name]) => isShown(name));
  const headings = columns.map(([name, title, spell]) => element("th", { className: spell ? "figure" : "" }, title ?? name));
  table.append(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}));
  const rows = results.map((result) => {
    const values = columns.map(([name, , spell]) => {
      const value = result[name];
      return value === null || value === "" ? null : !spell ? String(value) : value === "inf" ? Infinity : value;
    });
    const texts = values.map((value, column) => (value === null ? "" : (columns[column][2] ?? String)(value)));
    const cell = ([name, , spell], column) =>
      element("td", { className: spell ? "figure" : name === "status" ? result.status : name }, texts[column]);
    return { values, texts, build: () => element("tr", {}, ...columns.map(cell)) };
  });
  enliven(table, rows, true);
}

for (const table of document.querySelectorAll("table.sortable")) {
  enliven(table, [...table.tBodies[0].rows].map(writtenRow), table.classList.contains("filterable"));
}
fillResults(document.getElementById("all-results"));
