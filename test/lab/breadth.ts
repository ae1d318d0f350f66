/** Set by `npm run test:full`, under which some tests take more networks or rounds. */
export const IS_FULL = process.env.LAB_FULL === '1';
