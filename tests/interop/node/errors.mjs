// Prints the error that the Node host gives for each call: errors.mjs FLY_TS SDK CALLS_JSON

const { fly } = await import(process.argv[2]);
const { SpritesClient } = await import(process.argv[3]);
const sprites = fly(new SpritesClient(process.env.SPRITES_API_TOKEN, { baseURL: process.env.SPRITES_BASE_URL }));

const outcome = ([name, ...args]) =>
  sprites[name.replace(/_(.)/, (_, letter) => letter.toUpperCase())](...args).then(
    () => "ok",
    (error) => error.payload.tag,
  );
console.log(JSON.stringify(await Array.fromAsync(JSON.parse(process.argv[4]), outcome)));
