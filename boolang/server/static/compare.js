// The plain and the steered text, side by side.

import { byId, element } from "./dom.js";
import { Lane } from "./lane.js";

export const heading = (title, aside) => element("h2", {}, title, element("small", {}, aside));

export class CompareView {
  name = "compare";

  clear() {
    this.begin();
  }

  /** The element that holds a new run's texts, its lanes by side, and what its request adds. */
  begin() {
    const plain = new Lane(heading("Plain", "with no steering"), { id: "plain" });
    const steered = new Lane(heading("Steered", "the whole program"), { id: "steered" });
    const root = element("div", { className: "pair" }, plain.root, steered.root);
    byId("compare").replaceChildren(root);
    return { root, lanes: { plain, steered } };
  }
}
