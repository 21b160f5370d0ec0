//! Weighs the evidence: which causes it shows, who is to blame, and what only followed.

mod exits;
mod network;
mod progress;
mod ras;
mod votes;
mod waiting;

use std::collections::BTreeSet;

use super::evidence::{Clue, Evidence, Fact, Hit, Weight};
use super::line::leading;
use super::rank_map::Identity;
use super::{Cause, Finding, Quote, Severity};

const MAX_QUOTES: usize = 12;

/// How close a finding is to the root cause, closest first. Only the closest is reported as a
/// cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    /// A root cause, which is reported beside any other root causes.
    Root,
    /// A fault that explains what follows it, but that a root cause could have brought about.
    Secondary,
    /// A rank died by itself, perhaps of a root cause.
    Death,
    /// What the peers of a failed rank would also see.
    Symptom,
    Waiting,
    /// The job ended badly, as it does after any of the others.
    Ending,
}

/// A finding before it is weighed against the others.
struct Draft {
    cause: Cause,
    severity: Severity,
    depth: Depth,
    ranks: BTreeSet<u32>,
    hits: Vec<Hit>,
    detail: Option<String>,
    advice: Option<&'static str>,
}

/// Draws findings from the complete evidence.
struct Judge(Evidence);

pub fn judge(mut evidence: Evidence) -> Vec<Finding> {
    evidence.ras.end_report();
    evidence.nccl_tests.finish();
    evidence.rank_map.finish();
    let judge = Judge(evidence);
    let mut drafts: Vec<_> = [
        judge.gpu_fault(),
        judge.version_mismatch(),
        judge.transport_mismatch(),
        judge.collective_mismatch(),
        judge.local_interface(),
        judge.unopened_rdma(),
        judge.missing_rdma(),
        judge.socket_fallback(),
        judge.redirected_pcie(),
        judge.separate_worlds(),
        judge.outside_stop(),
        judge.missing_gpus(),
        judge.divergence(),
        judge.first_death(),
        judge.unexplained_failure(),
        judge.failed_start(),
        judge.stuck_rank(),
        judge.silent_workers(),
        judge.ras_report(),
        judge.harmless_xid(),
    ]
    .into_iter()
    .flatten()
    .chain(judge.0.clues().filter_map(|clue| judge.direct(clue)))
    .collect();
    drafts.sort_by_key(|it| (it.severity, it.depth, it.cause));

    let (mut kept, mut consequences) = (Vec::<Draft>::new(), Vec::new());
    for draft in drafts {
        if let Some(same) = kept.iter_mut().find(|it| it.cause == draft.cause)
            && draft.depth < Depth::Ending
        {
            same.merge(draft);
        } else if !kept.is_empty() && draft.depth > Depth::Root {
            consequences.extend(draft.hits);
        } else {
            kept.push(draft);
        }
    }
    let mut findings: Vec<_> = kept.into_iter().map(|draft| judge.to_finding(draft)).collect();
    if let Some(root) = findings.first_mut().filter(|it| it.severity == Severity::Fault) {
        let noticed = [Clue::Victim, Clue::Failure].map(|it| judge.0.hits(it)).concat();
        let mut quotes = judge.quotes(consequences.iter().chain(noticed));
        quotes.retain(|it| {
            !root.evidence.iter().any(|own| (&own.file, own.line) == (&it.file, it.line))
        });
        root.consequences = quotes;
    }
    findings
}

impl Draft {
    fn severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    fn at(self, depth: Depth) -> Self {
        Self { depth, ..self }
    }

    fn blaming(self, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { ranks: ranks.into_iter().collect(), ..self }
    }

    fn detail(self, detail: String) -> Self {
        Self { detail: Some(detail), ..self }
    }

    /// Takes in weaker evidence of the same cause.
    fn merge(&mut self, other: Self) {
        if self.ranks.is_empty() && self.detail.is_none() {
            self.ranks = other.ranks;
        }
        self.hits.extend(other.hits);
    }
}

impl Judge {
    /// Drafts a root fault from some hits, blamed on the ranks that they are about. `None` if there
    /// are no hits.
    fn draft<'a>(&self, cause: Cause, hits: impl IntoIterator<Item = &'a Hit>) -> Option<Draft> {
        let hits: Vec<_> = hits.into_iter().cloned().collect();
        (!hits.is_empty()).then(|| Draft {
            cause,
            severity: Severity::Fault,
            depth: Depth::Root,
            ranks: self.ranks(&hits),
            hits,
            detail: None,
            advice: None,
        })
    }

    /// Drafts a cause that single lines state.
    fn direct(&self, clue: Clue) -> Option<Draft> {
        let Clue::Of(cause, weight) = clue else {
            return None;
        };
        let mut hits = self.0.hits(clue);
        hits.retain(|it| weight == Weight::Sure || !self.was_survived(it));
        let mut draft = self.draft(cause, hits)?;
        match cause {
            // For these causes, the ranks that complain are as likely to be in the right.
            Cause::NcclVersionMismatch
            | Cause::CollectiveMismatch
            | Cause::RendezvousFailed
            | Cause::NodeLost
            | Cause::RankStuck => draft.ranks.clear(),
            Cause::TransportMismatch => return None,
            Cause::HostOutOfMemory | Cause::GpuFault if draft.ranks.is_empty() => {
                draft.ranks = self.first_death().map(|it| it.ranks).unwrap_or_default();
            }
            Cause::MemoryRegistrationFailed => self.check_cma(&mut draft),
            Cause::GpuOutOfMemory => self.check_kv_cache(&mut draft),
            _ => {}
        }
        match weight {
            Weight::Sure | Weight::Survivable => Some(draft),
            Weight::Secondary => Some(draft.at(Depth::Secondary)),
            Weight::Ambiguous if cause == Cause::RankStuck => Some(draft.at(Depth::Waiting)),
            Weight::Ambiguous if cause == Cause::RdmaPeerUnreachable => {
                Some(draft.at(Depth::Symptom))
            }
            Weight::Ambiguous => Some(draft.at(Depth::Symptom).blaming([])),
            Weight::Supporting => None,
        }
    }

    fn gpu_fault(&self) -> Option<Draft> {
        let xids = self.facts(Fact::FatalXid);
        // NCCL writes 0000:b1:00 as b1000. An Xid's pid is whoever happened to ask the driver.
        let on_gpu = |it: &Hit| {
            let bus = u64::from_str_radix(&it.value.replace(':', ""), 16).ok()?;
            self.0.rank_map.rank_on_gpu(it.who, bus << 4)
        };
        let ranks = xids.iter().filter_map(|it| on_gpu(it).or_else(|| self.rank(it.who)));
        let mut ranks: BTreeSet<_> = ranks.collect();
        if ranks.is_empty() && !xids.is_empty() {
            ranks = self.first_death().map(|it| it.ranks).unwrap_or_default();
        }
        Some(self.draft(Cause::GpuFault, xids)?.blaming(ranks))
    }

    fn harmless_xid(&self) -> Option<Draft> {
        let draft =
            self.draft(Cause::GpuFault, self.facts(Fact::OtherXid))?.severity(Severity::Note);
        let advice = Some("The GPU needs no reset. If a program crashed, look for the bug in it.");
        Some(Draft { advice, ..draft.detail("the driver logged an Xid that is not fatal".into()) })
    }

    fn check_cma(&self, draft: &mut Draft) {
        let (total, free) = (self.facts(Fact::CmaTotal), self.facts(Fact::CmaFree));
        let amount = |lines: &[&Hit]| leading::<u64>(&lines.last()?.value);
        if amount(&total).is_some() && amount(&free) > amount(&total) {
            draft.hits.extend(total.into_iter().chain(free).cloned());
            draft.advice = Some(
                "CmaFree exceeds CmaTotal: this kernel hands out pages that cannot be pinned, as \
                 Linux 7.0 does on a DGX Spark. Boot with kho=off, or go back to 6.17.",
            );
        }
    }

    fn check_kv_cache(&self, draft: &mut Draft) {
        let complaints = self.facts(Fact::KvCacheTooSmall);
        if draft.hits.iter().any(|it| complaints.iter().any(|other| other.last == it.last)) {
            draft.detail = Some("the engine's KV cache is too small for its context".into());
            draft.advice = Some(
                "Give the cache more memory: raise --kv-cache-memory-bytes if it is set, or else \
                 --gpu-memory-utilization (SGLang: --mem-fraction-static). If the GPU has no more, \
                 shorten the context with --max-model-len, or spread the model over more nodes.",
            );
        }
    }

    fn separate_worlds(&self) -> Option<Draft> {
        let nccl_tests = &self.0.nccl_tests;
        let draft = self
            .draft(Cause::SeparateWorlds, nccl_tests.separate().iter().chain(&nccl_tests.idle))?
            .blaming([]);
        // Several files with one rank each are taken for one launch, since the user passed them
        // together.
        let is_in_several_files =
            nccl_tests.idle.iter().any(|it| it.first.part != nccl_tests.idle[0].first.part);
        Some(match nccl_tests.separate().is_empty() && !is_in_several_files {
            true => draft
                .severity(Severity::Warning)
                .detail("the test had one rank, and measured no link".into()),
            false => draft,
        })
    }

    fn to_finding(&self, draft: Draft) -> Finding {
        let supporting = self.0.hits(Clue::Of(draft.cause, Weight::Supporting));
        let evidence = self.quotes(draft.hits.iter().chain(supporting));
        Finding {
            cause: draft.cause,
            severity: draft.severity,
            ranks: draft.ranks.into_iter().collect(),
            lines: evidence.iter().map(|it| it.line).collect(),
            summary: draft.detail.unwrap_or(draft.cause.meaning().into()),
            advice: draft.advice.unwrap_or(draft.cause.advice()).into(),
            evidence,
            consequences: Vec::new(),
        }
    }

    /// The first few different lines, put in the order of the logs.
    fn quotes<'a>(&self, hits: impl Iterator<Item = &'a Hit>) -> Vec<Quote> {
        let mut seen = BTreeSet::new();
        let mut chosen: Vec<_> = hits.filter(|it| seen.insert(it.first)).take(MAX_QUOTES).collect();
        chosen.sort_by_key(|it| it.first);
        chosen.into_iter().map(|it| self.0.quote(it)).collect()
    }

    fn was_survived(&self, hit: &Hit) -> bool {
        let part = &self.0.parts[hit.last.part as usize];
        // Other processes may go on for a moment after an error that ends the job.
        let may_be_fatal = hit.is_error && self.0.has_failed();
        part.has_recovered_from(hit.last.line) || (part.progress > hit.last.line && !may_be_fatal)
    }

    fn facts(&self, fact: Fact) -> Vec<&Hit> {
        self.0.hits(Clue::Fact(fact))
    }

    fn rank(&self, who: Identity) -> Option<u32> {
        self.0.rank_map.rank_of(who)
    }

    fn ranks<'a>(&self, hits: impl IntoIterator<Item = &'a Hit>) -> BTreeSet<u32> {
        hits.into_iter().filter_map(|it| self.rank(it.who)).collect()
    }
}
