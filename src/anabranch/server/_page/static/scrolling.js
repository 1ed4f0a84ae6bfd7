// Keeps the end of the chat in view, until the reader scrolls up.

import { $ } from "./dom.js";

const scroller = $("scroller");
let following = true;
let lastTop = 0;

export function toEnd() {
  following = true;
  $("to-end").hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function look() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 4) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
  $("to-end").hidden = following;
}

scroller.addEventListener("scroll", look);
$("to-end").onclick = () => (toEnd(), scroller.focus());
const sizes = new ResizeObserver(() => (look(), following && toEnd()));
sizes.observe($("content"));
sizes.observe(scroller);
