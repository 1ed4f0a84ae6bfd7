// Renders a React hook with no page. `onRender` gets what the hook gave at each render.
import { createElement, useEffect } from "react";
import { create } from "react-test-renderer";

globalThis.IS_REACT_NATIVE_TEST_ENVIRONMENT = true; // or the renderer prints that it is deprecated

export function mount(useHook, onRender) {
  let latest;
  let rendered = Promise.withResolvers();
  function Page() {
    const now = useHook();
    useEffect(() => {
      onRender((latest = now));
      rendered.resolve();
      rendered = Promise.withResolvers();
    });
    return null;
  }
  const page = create(createElement(Page));
  async function until(holds) {
    while (!latest || !holds()) {
      if (latest?.error) throw latest.error;
      await rendered.promise;
    }
  }
  return { until, unmount: () => page.unmount() };
}
