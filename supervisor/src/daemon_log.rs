//! A daemon's own log: text or JSON lines, on a standard error of bounded size.

use std::time::SystemTime;
use std::{fmt, io};

use ringkeeper_control::{LogFormat, Monitoring};
use ringkeeper_host::Home;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// A daemon's log starts over when it has outgrown this.
const LARGEST: i64 = 8 << 20;

/// Who puts the time on each line of text.
pub enum Stamps {
    Own,
    ByKeeper,
}

pub fn start(home: &Home, stamps: Stamps) {
    let log = tracing_subscriber::fmt()
        .with_writer(bounded_stderr)
        .with_target(false)
        .log_internal_errors(false);
    // The controller reports a file that is wrong.
    match (Monitoring::load(home).unwrap_or_default().logs.format, stamps) {
        (LogFormat::Json, _) => log.event_format(JsonLine).init(),
        (LogFormat::Text, Stamps::Own) => log.init(),
        (LogFormat::Text, Stamps::ByKeeper) => log.without_time().init(),
    }
}

/// A daemon of a cluster may run for years. A pipe or a journal has no size, and is left alone.
fn bounded_stderr() -> io::Stderr {
    if rustix::fs::fstat(io::stderr()).is_ok_and(|log| log.st_size > LARGEST) {
        let _ = rustix::fs::ftruncate(io::stderr(), 0);
    }
    io::stderr()
}

struct JsonLine;

impl<S, N> FormatEvent<S, N> for JsonLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut line: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields(Map::new());
        event.record(&mut fields);
        fields.set("time", humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        fields.set("level", event.metadata().level().as_str().to_lowercase());
        writeln!(line, "{}", Value::Object(fields.0))
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }
}
