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

pub const TOKEN: &str = "FOUNTAIN_TOKEN";

pub struct Fountain(pub Environment);

impl Imports for Fountain {
    fn link(linker: &mut Linker<State<Self>>) -> wasmtime::Result<()> {
        fountain::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)
    }
}

impl fountain::Host for Fountain {
    fn get(&mut self, path: String, query: Vec<(String, String)>) -> Result<Response, String> {
        let token = self
            .0
            .variable(&[TOKEN])
            .ok_or(format!("{TOKEN} is not set"))?;
        let endpoint = self
            .0
            .variable(&["FOUNTAIN_ENDPOINT"])
            .unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let mut url = run_agent_gate::base_url("FOUNTAIN_ENDPOINT", &endpoint)
            .map_err(|error| error.to_string())?;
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
