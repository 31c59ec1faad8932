// For an address without the right key, such as a bookmark from before the console was started again.
import { renewKey } from "./key.js";

document.querySelector("p").hidden = renewKey();
