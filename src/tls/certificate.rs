//! Makes and checks certificates. No error here quotes its input, which may be a key.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::admissionregistration::v1::MutatingWebhookConfiguration};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::time::ASN1Time;

use super::served::provider;
use crate::pod::after;

const CHAIN: &str = "tls.crt";
const KEY: &str = "tls.key";
const AUTHORITIES: &str = "ca.crt";
/// The clocks of several API servers can differ.
const BACKDATE: SignedDuration = SignedDuration::from_hours(-1);

pub type SecretData = BTreeMap<String, ByteString>;
pub type Certificate = CertificateDer<'static>;

#[derive(Debug, Clone)]
pub struct Pair {
    pub key: Arc<CertifiedKey>,
    pub authorities: Vec<Certificate>,
}

/// P-256 is ten times cheaper to check than the library's default, and each replica checks every few seconds.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// A new CA and one certificate from it. The CA's key is dropped, so nothing else can ever be signed with it.
pub fn issue(hosts: &[String], now: Timestamp, validity: SignedDuration) -> Result<SecretData> {
    let params = |hosts: &[String], name: String| {
        let time = |offset| ASN1Time::from_timestamp(after(now, offset).as_second()).map(|time| time.to_datetime());
        let mut params = CertificateParams::new(hosts)?;
        (params.not_before, params.not_after) = (time(BACKDATE)?, time(validity)?);
        params.distinguished_name.push(DnType::CommonName, name);
        anyhow::Ok(params)
    };
    let mut authority = params(&[], format!("podledger CA {now}"))?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;

    let mut leaf = params(hosts, "podledger".into())?;
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let key = new_key()?;
    let entries =
        [(CHAIN, leaf.signed_by(&key, &authority)?.pem()), (KEY, key.serialize_pem()), (AUTHORITIES, authority.pem())];
    Ok(entries.into_iter().map(|(name, pem)| (name.into(), ByteString(pem.into()))).collect())
}

/// Whatever certificates `pem` holds.
fn parse_all(pem: &[u8]) -> Vec<Certificate> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

/// The authorities that each webhook trusts.
pub fn bundles(configuration: &MutatingWebhookConfiguration) -> Vec<Vec<Certificate>> {
    let webhooks = configuration.webhooks.iter().flatten();
    webhooks.map(|it| parse_all(it.client_config.ca_bundle.as_ref().map_or(&[], |pem| &pem.0))).collect()
}

pub fn to_pem(certificates: &[Certificate]) -> String {
    let blocks: Vec<_> = certificates.iter().map(|der| pem::Pem::new("CERTIFICATE", der.to_vec())).collect();
    pem::encode_many(&blocks)
}

pub fn expiry(certificate: &Certificate) -> Option<Timestamp> {
    Timestamp::from_second(x509_parser::parse_x509_certificate(certificate).ok()?.1.validity().not_after.timestamp())
        .ok()
}

impl Pair {
    pub fn parse(data: &SecretData) -> Result<Self> {
        let entry = |name: &str| data.get(name).map_or(&[][..], |bytes| &bytes.0);
        let certificates = |name| {
            Some(parse_all(entry(name)))
                .filter(|all| !all.is_empty())
                .with_context(|| format!("{name} holds no certificate"))
        };
        let chain = certificates(CHAIN)?;
        let key =
            PrivateKeyDer::from_pem_slice(entry(KEY)).ok().with_context(|| format!("{KEY} holds no private key"))?;
        let key =
            CertifiedKey::from_der(chain, key, &provider()).with_context(|| format!("{KEY} does not fit {CHAIN}"))?;
        Ok(Self { key: Arc::new(key), authorities: certificates(AUTHORITIES)? })
    }

    /// Checks the pair as the API server would at that time.
    pub fn verify(&self, hosts: &[String], at: Timestamp) -> Result<()> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities.iter().cloned());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into()).build()?;
        let (leaf, intermediates) = self.key.cert.split_first().context("the chain is empty")?;
        let at = UnixTime::since_unix_epoch(at.as_duration().unsigned_abs());
        for host in hosts {
            verifier
                .verify_server_cert(leaf, intermediates, &ServerName::try_from(host.as_str())?, &[], at)
                .with_context(|| format!("{CHAIN} is not good for {host}"))?;
        }
        Ok(())
    }

    /// When the leaf expires, or the last of its authorities if that is sooner.
    pub fn expiry(&self) -> Option<Timestamp> {
        expiry(self.key.cert.first()?).min(self.authorities.iter().filter_map(expiry).max())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issued() -> SecretData {
        issue(&["127.0.0.1".into()], Timestamp::now(), SignedDuration::from_hours(1)).unwrap()
    }

    #[test]
    fn a_pair_is_good_only_for_its_hosts_and_its_time() {
        let (pair, now) = (Pair::parse(&issued()).unwrap(), Timestamp::now());
        assert!(pair.verify(&["127.0.0.1".into()], now).is_ok());
        assert!(pair.verify(&["podledger.other.svc".into()], now).is_err());
        assert!(pair.verify(&["127.0.0.1".into()], now + SignedDuration::from_hours(2)).is_err());
    }

    #[test]
    fn parts_of_two_pairs_do_not_make_one() {
        for swapped in [CHAIN, KEY, AUTHORITIES] {
            let mut data = issued();
            data.insert(swapped.into(), issued()[swapped].clone());
            assert!(
                Pair::parse(&data).and_then(|pair| pair.verify(&["127.0.0.1".into()], Timestamp::now())).is_err(),
                "{swapped}"
            );
        }
    }

    #[test]
    fn files_saved_on_windows_work() {
        let mut data = issued();
        for pem in data.values_mut() {
            pem.0 = String::from_utf8_lossy(&pem.0).replace('\n', "\r\n").into();
        }
        assert!(Pair::parse(&data).is_ok());
    }
}
