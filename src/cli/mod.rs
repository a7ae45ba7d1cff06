mod serve;
pub fn main() -> std::process::ExitCode { todo!() }
async fn connect(source: crate::cluster::api::Source) -> anyhow::Result<crate::cluster::Api> { todo!() }
