// The service's time. Ages are measured by it, since the browser's clock may be wrong.

let clockOffset = 0;

/** `time` is the service's time at this moment, in seconds since the epoch. */
export function setServiceTime(time) {
  clockOffset = time - Date.now() / 1000;
}

export const serviceTime = () => Date.now() / 1000 + clockOffset;
