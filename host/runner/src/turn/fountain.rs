//! The `fountain` import: an authenticated GET. The component decides what to ask.

use std::time::Duration;

use run_agent_base::environment::Environment;
use run_agent_component::instance::{Imports, State};
use run_agent_component::wit::fountain;
use run_agent_component::wit::fountain::Response;
use wasmtime::component::{HasSelf, Linker};

const DEFAULT_ENDPOINT: &str = "https://fountain.inevitable.fyi";
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// fountain's own name for its key, and chant's.
pub const KEYS: [&str; 2] = ["FOUNTAIN_API_KEY", "FOUNTAIN_TOKEN"];

/// The variables that name the server and hold its key. fountain and chant each have a pair, and a
/// key goes to the other pair's server only if its own names none.
pub fn variables(environment: &Environment) -> (&'static str, &'static str) {
    let ([own_url, chants_url], [own_key, chants_key]) =
        (["FOUNTAIN_BASE_URL", "FOUNTAIN_ENDPOINT"], KEYS);
    let is_set = |name| environment.variable(&[name]).is_some();
    match [own_url, own_key, chants_url, chants_key].map(is_set) {
        [_, _, true, true] => (chants_url, chants_key),
        [false, true, true, false] => (chants_url, own_key),
        [_, false, false, true] | [false, true, false, true] => (own_url, chants_key),
        [false, false, true, false] => (chants_url, chants_key),
        _ => (own_url, own_key),
    }
}

pub struct Fountain(pub Environment);

impl Imports for Fountain {
    fn link(linker: &mut Linker<State<Self>>) -> wasmtime::Result<()> {
        fountain::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)
    }
}

impl fountain::Host for Fountain {
    fn get(&mut self, path: String, query: Vec<(String, String)>) -> Result<Response, String> {
        let (url_variable, key_variable) = variables(&self.0);
        let token = self
            .0
            .variable(&[key_variable])
            .ok_or(format!("{key_variable} is not set"))?;
        let endpoint = self
            .0
            .variable(&[url_variable])
            .unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let mut url =
            run_agent_gate::base_url(url_variable, &endpoint).map_err(|error| error.to_string())?;
        url.set_path(&format!("{}{path}", url.path().trim_end_matches('/')));
        let client = run_agent_gate::client(&url).map_err(|error| error.to_string())?;
        run_agent_gate::block_on(async {
            let response = client
                .get(url)
                .query(&query)
                .bearer_auth(token)
                .timeout(TIME_LIMIT)
                .send()
                .await
                .map_err(run_agent_gate::describe)?;
            Ok(Response {
                status: response.status().as_u16(),
                body: run_agent_gate::body(response, MAX_REPLY_BYTES, TIME_LIMIT).await?,
            })
        })
    }
}
